# Written by `make crd` from worker/fusegraph/core/settings.py and operator/crd-template.yaml. Edit those.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencedeployments.fusegraph.dev
spec:
  group: fusegraph.dev
  scope: Namespaced
  names:
    kind: InferenceDeployment
    listKind: InferenceDeploymentList
    plural: inferencedeployments
    singular: inferencedeployment
    shortNames:
    - idep
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .status.summary.model
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Pods
      type: string
      jsonPath: .status.summary.pods
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Memory
      type: string
      jsonPath: .status.summary.memory
    - name: MTP
      type: integer
      jsonPath: .status.mtp.steps
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: URL
      type: string
      priority: 1
      jsonPath: .status.url
    - name: Weights
      type: string
      priority: 1
      jsonPath: .status.memory.weightFormat
    - name: Graph-Mem
      type: string
      priority: 1
      jsonPath: .status.summary.graphMemory
    - name: Shared-Pool
      type: boolean
      priority: 1
      jsonPath: .status.graphs.sharedPool
    - name: KV%
      type: integer
      priority: 1
      jsonPath: .status.kv.usedPercent
    - name: Accepted
      type: string
      priority: 1
      jsonPath: .status.mtp.acceptedPerRound
    - name: Max-Beam
      type: integer
      priority: 1
      jsonPath: .status.beam.maxWidth
    schema:
      openAPIV3Schema:
        description: A language model served by Fusegraph workers behind an OpenAI-compatible Service.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What to serve, and how. A change replaces the pods unless its field says otherwise.
            required:
            - model
            type: object
            properties:
              model:
                description: The checkpoint to serve.
                required:
                - uri
                type: object
                properties:
                  uri:
                    description: hf://org/name for the Hugging Face hub, pvc://claim/path for a folder on a PersistentVolumeClaim,
                      s3://, gs:// or az://bucket/path for a folder in a bucket, or oci://registry/repository:tag.
                      Outside a cluster, a plain hub name or a folder works too.
                    minLength: 1
                    type: string
                    maxLength: 1024
                    x-kubernetes-validations:
                    - rule: self.matches('^hf://[A-Za-z0-9_][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$')
                        || self.matches('^pvc://[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?(/.*)?$') || self.matches('^(s3|gs|az)://[a-z0-9][a-z0-9._-]{1,221}(/.*)?$')
                        || self.startsWith('oci://')
                      message: must be hf://org/name or pvc://claim/path, or start with s3://, gs://, az:// or oci://;
                        a revision goes in the field revision
                    - rule: '!self.startsWith(''oci://'') || self.matches(''^oci://[A-Za-z0-9.-]+(:[0-9]+)?/[a-z0-9]+([._/-]+[a-z0-9]+)*(:[A-Za-z0-9_][A-Za-z0-9_.-]*)?(@sha256:[0-9a-f]{64})?$'')'
                      message: must be oci://registry/repository:tag or oci://registry/repository@sha256:digest
                    - rule: self.startsWith('pvc://') || !self.matches('[?].*=')
                      message: cannot have a query; credentials go in model.credentialsSecretRef
                    - rule: '!self.matches(''/[.][.](/|$)'')'
                      message: must stay inside the claim, so it cannot hold '..'
                  revision:
                    description: A branch, tag or commit on the hub.
                    default: main
                    minLength: 1
                    type: string
                  servedName:
                    description: The model's name in requests. Unset, it is metadata.name, or without a manifest
                      the URI as typed.
                    minLength: 1
                    type: string
                  aliases:
                    description: Further names that the model answers to. Its URI without hf:// always works. A
                      change reaches running workers.
                    items:
                      minLength: 1
                      type: string
                    maxItems: 64
                    type: array
                  dtype:
                    description: The type that the model runs in. auto is bfloat16 on a GPU and float32 on a CPU.
                    default: auto
                    enum:
                    - auto
                    - bfloat16
                    - float16
                    - float32
                    type: string
                  quantization:
                    description: FP8 quantizes a 16-bit checkpoint as it is loaded, which about halves its weights.
                      A checkpoint that is already quantized needs no setting.
                    type: string
                    enum:
                    - FP8
                  weights:
                    description: Random builds the model and its draft from config.json alone, for benchmarks. If
                      there is no tokenizer, it uses a byte-level one.
                    default: Checkpoint
                    enum:
                    - Checkpoint
                    - Random
                    type: string
                  tokenSecretRef:
                    description: The Secret that holds a hub token. Workers get it as HF_TOKEN.
                    type: object
                    required:
                    - name
                    properties:
                      name:
                        description: The Secret's name.
                        type: string
                        minLength: 1
                        maxLength: 253
                      key:
                        description: The entry that holds the token.
                        type: string
                        minLength: 1
                        default: token
                  credentialsSecretRef:
                    description: The Secret for reading the model, the draft and the catalog from a bucket or a
                      registry. Its entries become environment variables, and a pull Secret works for oci://. Unset,
                      the pod's own identity is used.
                    type: object
                    required:
                    - name
                    properties:
                      name:
                        description: The Secret's name.
                        type: string
                        minLength: 1
                        maxLength: 253
                  cache:
                    description: Where downloads are kept. Unset, each pod downloads the model for itself.
                    type: object
                    required:
                    - claimName
                    properties:
                      claimName:
                        description: A PersistentVolumeClaim whose root is a hub cache (HF_HUB_CACHE), filled or
                          empty.
                        type: string
                        minLength: 1
                        maxLength: 253
              gpu:
                description: The devices of each worker.
                type: object
                default: {}
                properties:
                  count:
                    description: GPUs for each worker. 0 runs on the CPU. Outside a cluster, the default is a GPU
                      if there is one.
                    maximum: 8
                    minimum: 0
                    type: integer
                    default: 1
                  resourceName:
                    description: The extended resource to ask for, such as a MIG profile.
                    type: string
                    maxLength: 317
                    default: nvidia.com/gpu
                    x-kubernetes-validations:
                    - rule: self.matches('^[a-z0-9.-]+/[A-Za-z0-9_.-]+$')
                      message: must be an extended resource's name, such as nvidia.com/gpu
              tensorParallel:
                description: The number of ranks that a worker's model is sharded over, each with a GPU or a CPU
                  process. Unset, it is gpu.count and at least 1.
                maximum: 8
                minimum: 1
                type: integer
              memory:
                description: How much of the device's memory a worker takes.
                type: object
                default: {}
                properties:
                  utilizationPercent:
                    description: The percentage of the device's memory to fill. Catalogs go into the rest. Unset,
                      it is 96 on a GPU and 90 on a CPU.
                    maximum: 100
                    minimum: 1
                    type: integer
                  kvCacheMiB:
                    description: The size of the KV cache. Unset, it takes all that is left on a GPU, and on a CPU
                      room for a full batch at full context, up to 1 GiB. Recurrent states share its pool, and room
                      for them is added to this size.
                    minimum: 1
                    type: integer
                  kvDtype:
                    description: The type of the KV cache. `fp8` holds twice the tokens of a 16-bit model and reads
                      them faster, for a small loss of accuracy. It uses the checkpoint's KV scales, if it has any.
                      Unset or `auto`, it is the model's type.
                    enum:
                    - auto
                    - fp8
                    type: string
                  hostCacheMiB:
                    description: The size of each worker's cache in host memory, from which prompts and sessions
                      come back once the device has evicted them. Unset or 0, there is none.
                    minimum: 0
                    type: integer
              limits:
                description: How much work one worker accepts. An unset limit is lowered until the model fits; one
                  that is set never is.
                type: object
                default: {}
                properties:
                  maxContextTokens:
                    description: The most tokens in a prompt and its answer together. Unset, it is the model's context
                      length.
                    minimum: 2
                    type: integer
                  maxBatchSize:
                    description: Requests that run at once. Unset, it is 256 on a GPU and 8 on a CPU.
                    maximum: 1024
                    minimum: 1
                    type: integer
                  maxPrefillTokens:
                    description: Prompt tokens computed in one step. Unset, it is 4,096 on a GPU and 512 on a CPU.
                    maximum: 65536
                    minimum: 1
                    type: integer
                  maxQueued:
                    description: Requests that may wait for a place in the batch; more get a 429. A change reaches
                      running workers.
                    default: 1024
                    minimum: 0
                    type: integer
                  maxRequestsPerKey:
                    description: Requests that one API key may have open on a worker; more get a 429. Unset, there
                      is no such limit. A change reaches running workers.
                    minimum: 1
                    type: integer
              graphs:
                description: How steps are captured as CUDA graphs. A CPU runs them all eagerly.
                type: object
                default: {}
                properties:
                  mode:
                    description: Fused captures a whole decode step or speculative round as one graph, Separate
                      captures each forward pass on its own, and Eager captures nothing.
                    default: Fused
                    enum:
                    - Fused
                    - Separate
                    - Eager
                    type: string
                  sharePool:
                    description: Capture all graphs from one memory pool.
                    default: true
                    type: boolean
                  shareLogits:
                    description: Let all graphs write their logits into one set of buffers.
                    default: true
                    type: boolean
                  maxEntries:
                    description: How many step shapes stay captured; the least recently used is evicted. 0 runs
                      eagerly. Unset, all stay.
                    minimum: 0
                    type: integer
              mtp:
                description: Speculative decoding. An empty block turns it on; without the block, nothing is loaded
                  or reserved for it.
                type: object
                properties:
                  method:
                    description: Where drafts come from. Native is the checkpoint's own head. Auto uses mtp.draft
                      if that is set, else the checkpoint's head if it has one, else Ngram, which drafts from the
                      request's text and its key's recent answers.
                    default: Auto
                    enum:
                    - Auto
                    - Native
                    - Eagle
                    - DFlash
                    - DSpark
                    - DraftModel
                    - Ngram
                    type: string
                  draft:
                    description: An EAGLE, DFlash or DSpark head for this model, or a small model with the same
                      vocabulary.
                    required:
                    - uri
                    type: object
                    properties:
                      uri:
                        description: hf://org/name for the Hugging Face hub, pvc://claim/path for a folder on a
                          PersistentVolumeClaim, s3://, gs:// or az://bucket/path for a folder in a bucket, or oci://registry/repository:tag.
                          Outside a cluster, a plain hub name or a folder works too.
                        minLength: 1
                        type: string
                        maxLength: 1024
                        x-kubernetes-validations:
                        - rule: self.matches('^hf://[A-Za-z0-9_][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$')
                            || self.matches('^pvc://[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?(/.*)?$') || self.matches('^(s3|gs|az)://[a-z0-9][a-z0-9._-]{1,221}(/.*)?$')
                            || self.startsWith('oci://')
                          message: must be hf://org/name or pvc://claim/path, or start with s3://, gs://, az://
                            or oci://; a revision goes in the field revision
                        - rule: '!self.startsWith(''oci://'') || self.matches(''^oci://[A-Za-z0-9.-]+(:[0-9]+)?/[a-z0-9]+([._/-]+[a-z0-9]+)*(:[A-Za-z0-9_][A-Za-z0-9_.-]*)?(@sha256:[0-9a-f]{64})?$'')'
                          message: must be oci://registry/repository:tag or oci://registry/repository@sha256:digest
                        - rule: self.startsWith('pvc://') || !self.matches('[?].*=')
                          message: cannot have a query; credentials go in model.credentialsSecretRef
                        - rule: '!self.matches(''/[.][.](/|$)'')'
                          message: must stay inside the claim, so it cannot hold '..'
                      revision:
                        description: A branch, tag or commit on the hub.
                        default: main
                        minLength: 1
                        type: string
                  steps:
                    description: Tokens drafted in a round, up to mtp.maxSteps; 0 drafts none. A change reaches
                      running workers.
                    default: 3
                    maximum: 16
                    minimum: 0
                    type: integer
                  maxSteps:
                    description: The highest value that mtp.steps can take. It sizes the graphs and the scratch
                      memory.
                    default: 4
                    maximum: 16
                    minimum: 1
                    type: integer
                  adaptive:
                    description: Draft fewer tokens than mtp.steps where that is faster.
                    default: true
                    type: boolean
                  sampling:
                    description: How drafts are drawn. Greedy takes the likeliest token, and Rejection samples one.
                      Neither changes the answer's distribution.
                    default: Greedy
                    enum:
                    - Greedy
                    - Rejection
                    type: string
                x-kubernetes-validations:
                - rule: self.steps <= self.maxSteps
                  fieldPath: .steps
                  message: must not be above maxSteps; raise maxSteps or lower steps
                - rule: self.method in ['Auto', 'Native', 'Ngram'] || has(self.draft)
                  fieldPath: .draft
                  message: this method needs draft.uri
                - rule: self.method != 'Ngram' || !has(self.draft)
                  fieldPath: .draft
                  message: method Ngram uses no draft; remove draft, or choose Auto
                - rule: self.method != 'Native' || !has(self.draft)
                  fieldPath: .draft
                  message: method Native uses no draft; remove draft, or choose Auto
              adapters:
                description: LoRA adapters. An empty block reserves their slots, so that they can be added with
                  no restart.
                type: object
                properties:
                  maxRank:
                    description: The highest rank that an adapter may have. It sizes every slot.
                    default: 16
                    maximum: 256
                    minimum: 1
                    type: integer
                  maxLoaded:
                    description: Adapters on the device, and so in one batch. The others wait in host memory.
                    default: 8
                    maximum: 64
                    minimum: 1
                    type: integer
                  models:
                    description: The adapters. A change reaches running workers.
                    items:
                      description: A LoRA adapter as PEFT saves it.
                      required:
                      - uri
                      - name
                      type: object
                      properties:
                        uri:
                          description: hf://org/name for the Hugging Face hub, pvc://claim/path for a folder on
                            a PersistentVolumeClaim, s3://, gs:// or az://bucket/path for a folder in a bucket,
                            or oci://registry/repository:tag. Outside a cluster, a plain hub name or a folder works
                            too.
                          minLength: 1
                          type: string
                          maxLength: 1024
                          pattern: ^(pvc://.|(hf|s3|gs|az)://[^/:@?]+(/[^?]*)?$|oci://[^/:@?]+(:[0-9]+)?/[^?]+$)
                        revision:
                          description: A branch, tag or commit on the hub.
                          default: main
                          minLength: 1
                          type: string
                        name:
                          description: What a request gives as its model. It has no spaces or commas.
                          maxLength: 253
                          minLength: 1
                          pattern: ^[^\s\p{Z},]+$
                          type: string
                    maxItems: 1024
                    type: array
                    x-kubernetes-list-type: map
                    x-kubernetes-list-map-keys:
                    - name
                  claims:
                    description: PersistentVolumeClaims to mount for the adapters' pvc:// URIs. Those of the model,
                      the draft and the catalog are mounted already.
                    type: array
                    maxItems: 16
                    items:
                      type: string
                      minLength: 1
                      maxLength: 253
              beam:
                description: Beam search. A worker reserves memory for the three limits when it starts.
                type: object
                default: {}
                properties:
                  maxWidth:
                    description: The widest search; a wider request gets a 400.
                    default: 16
                    maximum: 4096
                    minimum: 1
                    type: integer
                  maxSteps:
                    description: Output tokens at full width. A narrower search may run longer in proportion.
                    default: 8
                    maximum: 4096
                    minimum: 1
                    type: integer
                  maxRequests:
                    description: Searches that one worker runs at once; more wait. Each also counts against limits.maxBatchSize.
                    default: 1
                    maximum: 64
                    minimum: 1
                    type: integer
                  catalog:
                    description: The items that /generate may return. Unset, a beam is any sequence of tokens.
                    required:
                    - uri
                    type: object
                    properties:
                      uri:
                        description: 'A file of JSON lines: pvc://claim/path, s3://, gs:// or az://bucket/path,
                          or oci://registry/repository:tag. Outside a cluster, a plain path works too.'
                        minLength: 1
                        type: string
                        maxLength: 1024
                        x-kubernetes-validations:
                        - rule: self.matches('^pvc://[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?/.*[^/]$') || self.matches('^(s3|gs|az)://[a-z0-9][a-z0-9._-]{1,221}/.*[^/]$')
                            || self.startsWith('oci://')
                          message: must name a file on a claim, such as pvc://items/catalog.jsonl, or a file in
                            a bucket, or start with oci://
                        - rule: '!self.startsWith(''oci://'') || self.matches(''^oci://[A-Za-z0-9.-]+(:[0-9]+)?/[a-z0-9]+([._/-]+[a-z0-9]+)*(:[A-Za-z0-9_][A-Za-z0-9_.-]*)?(@sha256:[0-9a-f]{64})?$'')'
                          message: must be oci://registry/repository:tag or oci://registry/repository@sha256:digest
                        - rule: self.startsWith('pvc://') || !self.matches('[?].*=')
                          message: cannot have a query; credentials go in model.credentialsSecretRef
                        - rule: '!self.matches(''/[.][.](/|$)'')'
                          message: must stay inside the claim, so it cannot hold '..'
              sessions:
                description: Conversations whose state a worker keeps between their turns.
                type: object
                default: {}
                properties:
                  max:
                    description: Sessions that one worker keeps; one more closes the longest idle one. 0 keeps none.
                      Unset, it is 16, or more with `memory.hostCacheMiB`.
                    maximum: 65536
                    minimum: 0
                    type: integer
                  idleSeconds:
                    description: How long a session stays open with no request. A change reaches running workers.
                    default: 600
                    minimum: 1
                    type: integer
              disaggregation:
                description: Further roles that take part of the work. Clients still talk to one address.
                type: object
                properties:
                  prefill:
                    description: Workers that compute prompts, and hand their state to the workers that decode.
                    type: object
                    properties:
                      gpu:
                        description: The devices of this role. A field that is unset is taken from the top-level
                          gpu.
                        type: object
                        properties:
                          count:
                            description: GPUs for each worker. 0 runs on the CPU.
                            maximum: 8
                            minimum: 0
                            type: integer
                          resourceName:
                            description: The extended resource to ask for.
                            type: string
                            maxLength: 317
                            x-kubernetes-validations:
                            - rule: self.matches('^[a-z0-9.-]+/[A-Za-z0-9_.-]+$')
                              message: must be an extended resource's name, such as nvidia.com/gpu
                      onFailure:
                        description: 'What a decode worker does when no prefill worker answers: Compute the prompt
                          itself, or Refuse with a 503.'
                        default: Compute
                        enum:
                        - Compute
                        - Refuse
                        type: string
                      timeoutSeconds:
                        description: How long a decode worker waits for a prefill worker before onFailure applies.
                        default: 60
                        minimum: 1
                        type: integer
                      minTokens:
                        description: A decode worker computes a prompt itself if it has fewer uncached tokens than
                          this.
                        default: 0
                        minimum: 0
                        type: integer
                      checksums:
                        description: Check each transferred KV cache against a checksum.
                        default: false
                        type: boolean
                      replicas:
                        description: The number of prefill workers; none while replicas is 0. A change replaces
                          no pod.
                        type: integer
                        format: int32
                        minimum: 0
                        default: 1
                      pod:
                        description: The pods of this role. A field that is set replaces the top-level pod's whole
                          field.
                        type: object
                        properties:
                          image:
                            description: The worker's image. Unset, it is the operator's CUDA or CPU image.
                            type: string
                            minLength: 1
                          imagePullSecrets:
                            description: Secrets for pulling the image.
                            type: array
                            items:
                              type: object
                              required:
                              - name
                              properties:
                                name:
                                  description: The Secret's name.
                                  type: string
                          resources:
                            description: The container's requests and limits. The GPU comes from gpu.count. A pod
                              that downloads without model.cache requests 16Gi of ephemeral-storage, or 2Gi on a
                              CPU, unless that is set here. memory.hostCacheMiB and about 5% more are added to the
                              memory.
                            type: object
                            properties:
                              requests:
                                description: What the scheduler reserves.
                                type: object
                                additionalProperties:
                                  x-kubernetes-preserve-unknown-fields: true
                              limits:
                                description: The most that the container may use.
                                type: object
                                additionalProperties:
                                  x-kubernetes-preserve-unknown-fields: true
                          shmSize:
                            description: The size of /dev/shm.
                            x-kubernetes-int-or-string: true
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGT]i|[kMGT])?$
                          env:
                            description: Environment variables. They override the operator's variables of the same
                              name.
                            type: array
                            x-kubernetes-list-type: map
                            x-kubernetes-list-map-keys:
                            - name
                            items:
                              type: object
                              required:
                              - name
                              properties:
                                name:
                                  description: The variable's name.
                                  type: string
                                  minLength: 1
                                value:
                                  description: Its value.
                                  type: string
                                valueFrom:
                                  description: Where its value comes from.
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                          envFrom:
                            description: Secrets and ConfigMaps whose entries become environment variables.
                            type: array
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          initContainers:
                            description: Containers that run before the worker, or with restartPolicy Always beside
                              it.
                            type: array
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          volumes:
                            description: More volumes.
                            type: array
                            maxItems: 64
                            x-kubernetes-list-type: map
                            x-kubernetes-list-map-keys:
                            - name
                            items:
                              type: object
                              required:
                              - name
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                name:
                                  description: The volume's name.
                                  type: string
                                  maxLength: 63
                                  x-kubernetes-validations:
                                  - rule: '!self.startsWith(''fusegraph-'')'
                                    message: names that start with fusegraph- are the operator's
                          volumeMounts:
                            description: More mounts. They override the operator's mounts at the same path.
                            type: array
                            x-kubernetes-list-type: map
                            x-kubernetes-list-map-keys:
                            - mountPath
                            items:
                              type: object
                              required:
                              - name
                              - mountPath
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                name:
                                  description: The volume's name.
                                  type: string
                                mountPath:
                                  description: Where it appears.
                                  type: string
                          labels:
                            description: More labels. The operator's own cannot be replaced.
                            type: object
                            additionalProperties:
                              type: string
                          annotations:
                            description: More annotations. The operator's own cannot be replaced.
                            type: object
                            additionalProperties:
                              type: string
                          nodeSelector:
                            description: Labels that the node must have.
                            type: object
                            additionalProperties:
                              type: string
                          tolerations:
                            description: Taints that the pod tolerates.
                            type: array
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          affinity:
                            description: Node and pod affinity.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          topologySpreadConstraints:
                            description: How the pods spread over zones or nodes. Unset, labelSelector is the role's
                              pods.
                            type: array
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          securityContext:
                            description: The pod's security context, in place of the default one (fsGroup 65532
                              with a cache).
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          runtimeClassName:
                            description: The pod's RuntimeClass.
                            type: string
                          priorityClassName:
                            description: The pod's PriorityClass.
                            type: string
                          serviceAccountName:
                            description: The pod's ServiceAccount. Its token is not mounted.
                            type: string
                  ffn:
                    description: Workers that hold the FFN or expert weights, while the others keep attention and
                      the KV cache.
                    type: object
                    properties:
                      gpu:
                        description: The devices of this role. A field that is unset is taken from the top-level
                          gpu.
                        type: object
                        properties:
                          count:
                            description: GPUs for each worker. 0 runs on the CPU.
                            maximum: 8
                            minimum: 0
                            type: integer
                          resourceName:
                            description: The extended resource to ask for.
                            type: string
                            maxLength: 317
                            x-kubernetes-validations:
                            - rule: self.matches('^[a-z0-9.-]+/[A-Za-z0-9_.-]+$')
                              message: must be an extended resource's name, such as nvidia.com/gpu
                      attentionPerFfn:
                        description: Attention workers for each FFN worker. In a cluster, replicas must be a multiple
                          of it.
                        default: 1
                        maximum: 16
                        minimum: 1
                        type: integer
                      pod:
                        description: The pods of this role. A field that is set replaces the top-level pod's whole
                          field.
                        type: object
                        properties:
                          image:
                            description: The worker's image. Unset, it is the operator's CUDA or CPU image.
                            type: string
                            minLength: 1
                          imagePullSecrets:
                            description: Secrets for pulling the image.
                            type: array
                            items:
                              type: object
                              required:
                              - name
                              properties:
                                name:
                                  description: The Secret's name.
                                  type: string
                          resources:
                            description: The container's requests and limits. The GPU comes from gpu.count. A pod
                              that downloads without model.cache requests 16Gi of ephemeral-storage, or 2Gi on a
                              CPU, unless that is set here. memory.hostCacheMiB and about 5% more are added to the
                              memory.
                            type: object
                            properties:
                              requests:
                                description: What the scheduler reserves.
                                type: object
                                additionalProperties:
                                  x-kubernetes-preserve-unknown-fields: true
                              limits:
                                description: The most that the container may use.
                                type: object
                                additionalProperties:
                                  x-kubernetes-preserve-unknown-fields: true
                          shmSize:
                            description: The size of /dev/shm.
                            x-kubernetes-int-or-string: true
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGT]i|[kMGT])?$
                          env:
                            description: Environment variables. They override the operator's variables of the same
                              name.
                            type: array
                            x-kubernetes-list-type: map
                            x-kubernetes-list-map-keys:
                            - name
                            items:
                              type: object
                              required:
                              - name
                              properties:
                                name:
                                  description: The variable's name.
                                  type: string
                                  minLength: 1
                                value:
                                  description: Its value.
                                  type: string
                                valueFrom:
                                  description: Where its value comes from.
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                          envFrom:
                            description: Secrets and ConfigMaps whose entries become environment variables.
                            type: array
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          initContainers:
                            description: Containers that run before the worker, or with restartPolicy Always beside
                              it.
                            type: array
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          volumes:
                            description: More volumes.
                            type: array
                            maxItems: 64
                            x-kubernetes-list-type: map
                            x-kubernetes-list-map-keys:
                            - name
                            items:
                              type: object
                              required:
                              - name
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                name:
                                  description: The volume's name.
                                  type: string
                                  maxLength: 63
                                  x-kubernetes-validations:
                                  - rule: '!self.startsWith(''fusegraph-'')'
                                    message: names that start with fusegraph- are the operator's
                          volumeMounts:
                            description: More mounts. They override the operator's mounts at the same path.
                            type: array
                            x-kubernetes-list-type: map
                            x-kubernetes-list-map-keys:
                            - mountPath
                            items:
                              type: object
                              required:
                              - name
                              - mountPath
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                name:
                                  description: The volume's name.
                                  type: string
                                mountPath:
                                  description: Where it appears.
                                  type: string
                          labels:
                            description: More labels. The operator's own cannot be replaced.
                            type: object
                            additionalProperties:
                              type: string
                          annotations:
                            description: More annotations. The operator's own cannot be replaced.
                            type: object
                            additionalProperties:
                              type: string
                          nodeSelector:
                            description: Labels that the node must have.
                            type: object
                            additionalProperties:
                              type: string
                          tolerations:
                            description: Taints that the pod tolerates.
                            type: array
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          affinity:
                            description: Node and pod affinity.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          topologySpreadConstraints:
                            description: How the pods spread over zones or nodes. Unset, labelSelector is the role's
                              pods.
                            type: array
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          securityContext:
                            description: The pod's security context, in place of the default one (fsGroup 65532
                              with a cache).
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          runtimeClassName:
                            description: The pod's RuntimeClass.
                            type: string
                          priorityClassName:
                            description: The pod's PriorityClass.
                            type: string
                          serviceAccountName:
                            description: The pod's ServiceAccount. Its token is not mounted.
                            type: string
              replicas:
                description: The number of workers that clients reach, and the target of /scale. A change replaces
                  no pod.
                type: integer
                format: int32
                minimum: 0
                default: 1
              idle:
                description: Stop the workers while the model is unused, and start them for the next request, which
                  waits. Unset, they always run. A change replaces no pod.
                type: object
                required:
                - afterSeconds
                properties:
                  afterSeconds:
                    description: How long the workers must have had no request.
                    type: integer
                    format: int32
                    minimum: 1
                  holdSeconds:
                    description: How long a request may wait for a worker before it gets a 503. Unset, it is 1,800.
                    type: integer
                    minimum: 1
                    maximum: 86400
              rollout:
                description: How pods are replaced. The default needs no spare GPU, and so interrupts a single replica.
                type: object
                default:
                  maxSurge: 0
                  maxUnavailable: 1
                x-kubernetes-validations:
                - rule: self.maxSurge > 0 || self.maxUnavailable > 0
                  message: maxSurge and maxUnavailable cannot both be 0
                properties:
                  maxSurge:
                    description: Pods that may run on top of replicas. A change replaces no pod.
                    type: integer
                    format: int32
                    minimum: 0
                    default: 0
                  maxUnavailable:
                    description: Pods that may be missing from replicas. A change replaces no pod.
                    type: integer
                    format: int32
                    minimum: 0
                    default: 1
                  startupSeconds:
                    description: How long a worker may take to become ready before it is restarted. The time starts
                      anew whenever its download advances.
                    type: integer
                    minimum: 1
                    maximum: 86400
                    default: 1800
                  drainSeconds:
                    description: How long a worker that is told to stop may go on with its open requests.
                    type: integer
                    minimum: 0
                    maximum: 86400
                    default: 120
                  disruptionBudget:
                    description: Let node drains evict one pod at a time. A change replaces no pod.
                    type: boolean
                    default: true
                  check:
                    description: Check a changed spec in a pod of its own, before any pod that serves is stopped.
                      Unset, it is true. A change replaces no pod.
                    type: boolean
                  rollBack:
                    description: Return to the last spec that served if a changed one cannot start. Unset, it is
                      true. A change replaces no pod.
                    type: boolean
              service:
                description: The Service in front of the workers.
                type: object
                default: {}
                properties:
                  port:
                    description: The Service's port. A change replaces no pod.
                    type: integer
                    minimum: 1
                    maximum: 65535
                    default: 8000
                  type:
                    description: The Service's type. Unset, it is ClusterIP. A change replaces no pod.
                    type: string
                    enum:
                    - ClusterIP
                    - NodePort
                    - LoadBalancer
                  annotations:
                    description: The Service's annotations, as a load balancer needs them. A change replaces no
                      pod.
                    type: object
                    additionalProperties:
                      type: string
                  inferencePool:
                    description: Also make an InferencePool with the Service's name, for an inference gateway. An
                      empty block turns it on. A change replaces no pod.
                    type: object
                    properties:
                      endpointPickerRef:
                        description: The pool's endpoint picker, in the form that it has in an InferencePool.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  apiKeySecretRef:
                    description: The Secret with the keys that clients must send. Probes, /metrics and /status stay
                      open.
                    type: object
                    required:
                    - name
                    properties:
                      name:
                        description: The Secret's name.
                        type: string
                        minLength: 1
                        maxLength: 253
                      key:
                        description: The entry that holds the only API key, which has all rights. Unset, each entry
                          is a named key, and changes to the Secret reach running workers.
                        type: string
                        minLength: 1
                  tlsSecretRef:
                    description: A TLS Secret. The Service then speaks only HTTPS, and a renewed certificate reaches
                      running workers.
                    type: object
                    required:
                    - name
                    properties:
                      name:
                        description: The Secret's name.
                        type: string
                        minLength: 1
                        maxLength: 253
                  corsOrigins:
                    description: The sites whose pages may call the API from a browser, or * for all.
                    type: array
                    maxItems: 64
                    items:
                      type: string
                      maxLength: 300
                      x-kubernetes-validations:
                      - rule: self == '*' || self.matches('(?i)^[a-z][a-z0-9+.-]*://([a-z0-9._-]+|[[][0-9a-f:.]+[]])(:[0-9]{1,5})?/?$')
                        message: must be * or an origin with no path, such as https://chat.example.com
                  networkPolicy:
                    description: With disaggregation or tensorParallel, admit anyone to the workers' API port and
                      only this resource's pods to their other ports. A change replaces no pod.
                    type: boolean
                    default: true
              pod:
                description: Additions to the workers' pods. Each field has the form that it has in a Pod.
                type: object
                default: {}
                properties:
                  image:
                    description: The worker's image. Unset, it is the operator's CUDA or CPU image.
                    type: string
                    minLength: 1
                  imagePullSecrets:
                    description: Secrets for pulling the image.
                    type: array
                    items:
                      type: object
                      required:
                      - name
                      properties:
                        name:
                          description: The Secret's name.
                          type: string
                  resources:
                    description: The container's requests and limits. The GPU comes from gpu.count. A pod that downloads
                      without model.cache requests 16Gi of ephemeral-storage, or 2Gi on a CPU, unless that is set
                      here. memory.hostCacheMiB and about 5% more are added to the memory.
                    type: object
                    properties:
                      requests:
                        description: What the scheduler reserves.
                        type: object
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                      limits:
                        description: The most that the container may use.
                        type: object
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                  shmSize:
                    description: The size of /dev/shm. What is used of it counts as the pod's memory.
                    x-kubernetes-int-or-string: true
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGT]i|[kMGT])?$
                    default: 1Gi
                  env:
                    description: Environment variables. They override the operator's variables of the same name.
                    type: array
                    x-kubernetes-list-type: map
                    x-kubernetes-list-map-keys:
                    - name
                    items:
                      type: object
                      required:
                      - name
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                          minLength: 1
                        value:
                          description: Its value.
                          type: string
                        valueFrom:
                          description: Where its value comes from.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                  envFrom:
                    description: Secrets and ConfigMaps whose entries become environment variables.
                    type: array
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  initContainers:
                    description: Containers that run before the worker, or with restartPolicy Always beside it.
                    type: array
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  volumes:
                    description: More volumes.
                    type: array
                    maxItems: 64
                    x-kubernetes-list-type: map
                    x-kubernetes-list-map-keys:
                    - name
                    items:
                      type: object
                      required:
                      - name
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        name:
                          description: The volume's name.
                          type: string
                          maxLength: 63
                          x-kubernetes-validations:
                          - rule: '!self.startsWith(''fusegraph-'')'
                            message: names that start with fusegraph- are the operator's
                  volumeMounts:
                    description: More mounts. They override the operator's mounts at the same path.
                    type: array
                    x-kubernetes-list-type: map
                    x-kubernetes-list-map-keys:
                    - mountPath
                    items:
                      type: object
                      required:
                      - name
                      - mountPath
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        name:
                          description: The volume's name.
                          type: string
                        mountPath:
                          description: Where it appears.
                          type: string
                  labels:
                    description: More labels. The operator's own cannot be replaced.
                    type: object
                    additionalProperties:
                      type: string
                  annotations:
                    description: More annotations. The operator's own cannot be replaced.
                    type: object
                    additionalProperties:
                      type: string
                  nodeSelector:
                    description: Labels that the node must have.
                    type: object
                    additionalProperties:
                      type: string
                  tolerations:
                    description: Taints that the pod tolerates.
                    type: array
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  affinity:
                    description: Node and pod affinity.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  topologySpreadConstraints:
                    description: How the pods spread over zones or nodes. Unset, labelSelector is the role's pods.
                    type: array
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  securityContext:
                    description: The pod's security context, in place of the default one (fsGroup 65532 with a cache).
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  runtimeClassName:
                    description: The pod's RuntimeClass.
                    type: string
                  priorityClassName:
                    description: The pod's PriorityClass.
                    type: string
                  serviceAccountName:
                    description: The pod's ServiceAccount. Its token is not mounted.
                    type: string
            x-kubernetes-validations:
            - rule: '!has(self.tensorParallel) || self.gpu.count in [0, self.tensorParallel]'
              fieldPath: .tensorParallel
              message: must equal gpu.count, unless that is 0; leave it out, or set both
            - rule: '!self.?disaggregation.?ffn.hasValue() || (self.?tensorParallel.orValue(1) == 1 && self.gpu.count
                <= 1 && self.disaggregation.ffn.?gpu.?count.orValue(0) <= 1)'
              fieldPath: .disaggregation.ffn
              message: cannot be combined with tensorParallel or a gpu.count above 1
            - rule: 'self.?disaggregation.?prefill.?gpu.?count.orValue(0) in [0, self.?tensorParallel.orValue(self.gpu.count
                > 0 ? self.gpu.count : 1)]'
              fieldPath: .disaggregation.prefill.gpu.count
              message: must be 0 or the tensor-parallel size of the decode workers; leave it out to inherit gpu.count
            - rule: '!self.?disaggregation.?ffn.hasValue() || self.replicas % self.disaggregation.ffn.attentionPerFfn
                == 0'
              fieldPath: .replicas
              message: must be a multiple of disaggregation.ffn.attentionPerFfn
          status:
            description: What the pods and the workers report. What is not measured is absent.
            type: object
            properties:
              observedGeneration:
                description: The generation that this status describes.
                type: integer
              url:
                description: The base URL for OpenAI clients inside the cluster.
                type: string
              replicas:
                description: Pods of the serve role that are not terminating.
                type: integer
              readyReplicas:
                description: Pods of the serve role that take requests.
                type: integer
              selector:
                description: The label selector of the serve role's pods.
                type: string
              conditions:
                description: Ready (every role serves this generation), Available (something answers), Fits (in
                  the device's memory) and ImageCurrent (no worker is behind the operator's default image).
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
                items:
                  type: object
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  properties:
                    type:
                      description: Ready, Available, Fits or ImageCurrent.
                      type: string
                    status:
                      description: Whether it holds.
                      type: string
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                    reason:
                      description: The cause in one word.
                      type: string
                    message:
                      description: The cause and how to fix it.
                      type: string
                    observedGeneration:
                      description: The generation that it describes.
                      type: integer
                    lastTransitionTime:
                      description: When status last changed.
                      type: string
                      format: date-time
              served:
                description: The last spec that served. Workers keep it, or return to it, while another is not known
                  to work. Its images are kept until a change replaces the pods.
                type: object
                properties:
                  generation:
                    description: The last generation that had this spec.
                    type: integer
                  spec:
                    description: The spec as JSON.
                    type: string
                  totalMiB:
                    description: The memory of each role's smallest device. A changed spec is checked against it.
                    type: object
                    properties:
                      serve:
                        description: The serve role's.
                        type: integer
                      prefill:
                        description: The prefill role's.
                        type: integer
                      ffn:
                        description: The FFN role's.
                        type: integer
                  revision:
                    description: A hash of the fields whose change replaces the pods.
                    type: string
                  image:
                    description: The serve role's image.
                    type: string
                  prefillImage:
                    description: The prefill role's image.
                    type: string
                  ffnImage:
                    description: The FFN role's image.
                    type: string
              candidate:
                description: A changed spec that has not served yet; absent if there is none.
                type: object
                properties:
                  id:
                    description: A hash of its revision and its images.
                    type: string
                  state:
                    description: Checking, Refused, Starting or RolledBack.
                    type: string
                  reason:
                    description: Why it was refused or rolled back; in one word.
                    type: string
                  message:
                    description: That cause and how to fix it.
                    type: string
              idle:
                description: How far scaling to zero has come; absent while the workers are in use.
                type: object
                properties:
                  state:
                    description: Closing while requests are moved to the activator, and Asleep once no worker is
                      wanted.
                    type: string
                  since:
                    description: When that state began.
                    type: string
                    format: date-time
              peerSecretRenewals:
                description: How often the peers' Secret was found deleted and made anew, which replaces the pods.
                type: integer
              memory:
                description: The memory of the fullest worker. On a CPU, that of its process and its container.
                type: object
                properties:
                  device:
                    description: The device's name.
                    type: string
                  totalMiB:
                    description: The device's memory or the container's limit.
                    type: integer
                  usedMiB:
                    description: What is in use; the sum of the parts below but hostCacheMiB.
                    type: integer
                  estimatedMiB:
                    description: What the worker expected before it loaded anything.
                    type: integer
                  weightsMiB:
                    description: The model's weights.
                    type: integer
                  weightFormat:
                    description: The weights' quantization, such as FP8 or INT4, or else their type.
                    type: string
                  draftWeightsMiB:
                    description: The draft model's weights.
                    type: integer
                  kvCacheMiB:
                    description: The KV cache.
                    type: integer
                  recurrentStateMiB:
                    description: The recurrent state that requests and sessions hold now; absent without such layers.
                    type: integer
                  scratchMiB:
                    description: The running requests' tables and the drafts' KV.
                    type: integer
                  beamMiB:
                    description: The beams' own KV and tables; also the catalogs.
                    type: integer
                  graphPoolMiB:
                    description: The CUDA graphs' pools.
                    type: integer
                  logitsMiB:
                    description: The logits buffers.
                    type: integer
                  handoffMiB:
                    description: The buffers for handing prompts over.
                    type: integer
                  adaptersMiB:
                    description: The slots for LoRA adapters.
                    type: integer
                  hostCacheMiB:
                    description: The KV cache in the host's memory, apart from the device's.
                    type: integer
                  otherMiB:
                    description: The rest, such as the runtime and its libraries.
                    type: integer
              adapters:
                description: Each adapter of the spec; absent while no worker serves.
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: The adapter's name.
                      type: string
                    state:
                      description: Ready on every worker, Failed on any, or else Loading.
                      type: string
                    message:
                      description: Why it failed.
                      type: string
              roles:
                description: Each role's readiness and memory; absent without disaggregation.
                type: array
                maxItems: 3
                items:
                  type: object
                  properties:
                    name:
                      description: serve, prefill or ffn.
                      type: string
                    replicas:
                      description: The pods that the spec asks for.
                      type: integer
                    readyReplicas:
                      description: The role's ready pods, of any revision.
                      type: integer
                    memory:
                      description: The memory of the role's fullest worker.
                      type: object
                      properties:
                        device:
                          description: The device's name.
                          type: string
                        totalMiB:
                          description: The device's memory or the container's limit.
                          type: integer
                        usedMiB:
                          description: What is in use; the sum of the parts below but hostCacheMiB.
                          type: integer
                        estimatedMiB:
                          description: What the worker expected before it loaded anything.
                          type: integer
                        weightsMiB:
                          description: The model's weights.
                          type: integer
                        weightFormat:
                          description: The weights' quantization, such as FP8 or INT4, or else their type.
                          type: string
                        draftWeightsMiB:
                          description: The draft model's weights.
                          type: integer
                        kvCacheMiB:
                          description: The KV cache.
                          type: integer
                        recurrentStateMiB:
                          description: The recurrent state that requests and sessions hold now; absent without such
                            layers.
                          type: integer
                        scratchMiB:
                          description: The running requests' tables and the drafts' KV.
                          type: integer
                        beamMiB:
                          description: The beams' own KV and tables; also the catalogs.
                          type: integer
                        graphPoolMiB:
                          description: The CUDA graphs' pools.
                          type: integer
                        logitsMiB:
                          description: The logits buffers.
                          type: integer
                        handoffMiB:
                          description: The buffers for handing prompts over.
                          type: integer
                        adaptersMiB:
                          description: The slots for LoRA adapters.
                          type: integer
                        hostCacheMiB:
                          description: The KV cache in the host's memory, apart from the device's.
                          type: integer
                        otherMiB:
                          description: The rest, such as the runtime and its libraries.
                          type: integer
              handoff:
                description: Prompts handed from prefill to decode since the workers started; summed over them.
                type: object
                properties:
                  sent:
                    description: Handed over by prefill workers.
                    type: integer
                    format: int64
                  held:
                    description: Waiting in prefill workers to be taken.
                    type: integer
                  received:
                    description: Taken over by decode workers.
                    type: integer
                    format: int64
                  computedLocally:
                    description: Computed by a decode worker itself.
                    type: integer
                    format: int64
              ffn:
                description: The FFN workers' steps since their start.
                type: object
                properties:
                  replayed:
                    description: Steps that replayed a graph.
                    type: integer
                    format: int64
                  eager:
                    description: Steps that ran eagerly.
                    type: integer
                    format: int64
              graphs:
                description: CUDA graphs as the workers report them.
                type: object
                properties:
                  mode:
                    description: The mode that the workers run in.
                    type: string
                  captured:
                    description: Graphs captured by all workers.
                    type: integer
                  sharedPool:
                    description: Whether every worker's graphs share one pool.
                    type: boolean
                  sharedOutputBuffers:
                    description: Logits buffers that a worker's graphs share.
                    type: integer
                  bytesPerGraph:
                    description: The memory that one graph takes; the highest among the workers.
                    type: integer
                    format: int64
                  replayPercent:
                    description: The share of steps that replayed a graph; rounded down.
                    type: integer
                  evictions:
                    description: Steps whose graphs were evicted under graphs.maxEntries.
                    type: integer
                  misses:
                    description: Evicted steps that were needed and captured again.
                    type: integer
                  fallbacks:
                    description: Steps that ran eagerly, by cause.
                    type: array
                    items:
                      type: object
                      properties:
                        cause:
                          description: Why no graph was replayed.
                          type: string
                        count:
                          description: How often.
                          type: integer
              mtp:
                description: Speculation as the workers report it.
                type: object
                properties:
                  method:
                    description: Where drafts come from.
                    type: string
                  steps:
                    description: Tokens drafted in a round; the lowest among the workers.
                    type: integer
                  activeSteps:
                    description: What mtp.adaptive has chosen; the lowest among the workers.
                    type: integer
                  acceptedPerRound:
                    description: Tokens that a round yields; 1.0 with no draft accepted.
                    type: string
              beam:
                description: Beam search as the workers report it.
                type: object
                properties:
                  maxWidth:
                    description: The widest search; the lowest among the workers.
                    type: integer
                  maxSteps:
                    description: Output tokens at full width; the lowest among the workers.
                    type: integer
                  maxRequests:
                    description: Searches at once on one worker; the lowest among the workers.
                    type: integer
                  running:
                    description: Searches that run now on all workers.
                    type: integer
                  searches:
                    description: Searches that all workers have finished.
                    type: integer
                  kvMiB:
                    description: The part of memory.beamMiB that is KV.
                    type: integer
              sessions:
                description: Sessions as the workers report them.
                type: object
                properties:
                  open:
                    description: Sessions that are open on all workers.
                    type: integer
                  max:
                    description: Sessions that all workers together can have open.
                    type: integer
                    format: int64
                  idleSeconds:
                    description: The value in force; the lowest among the workers.
                    type: integer
                    format: int64
                  residentTokens:
                    description: Tokens whose state they keep.
                    type: integer
                    format: int64
                  bytesPerSession:
                    description: The fixed memory of one session.
                    type: integer
                    format: int64
                  bytesPerToken:
                    description: The memory of each token in a session.
                    type: integer
                    format: int64
              kv:
                description: The KV caches of all workers.
                type: object
                properties:
                  totalTokens:
                    description: Tokens that they hold when full.
                    type: integer
                  usedPercent:
                    description: The share that running requests hold.
                    type: integer
              limits:
                description: The limits in force, after unset ones were lowered to fit; the lowest among the workers.
                type: object
                properties:
                  maxContextTokens:
                    description: Prompt and answer together.
                    type: integer
                  maxBatchSize:
                    description: Requests that run at once.
                    type: integer
                  maxPrefillTokens:
                    description: Prompt tokens in one step.
                    type: integer
                  maxQueued:
                    description: Requests that may wait.
                    type: integer
                  maxRequestsPerKey:
                    description: Requests that one API key may have open.
                    type: integer
                    format: int64
              lowered:
                description: The unset settings that workers lowered so that the model fits; absent if there are
                  none.
                type: array
                items:
                  type: object
                  properties:
                    field:
                      description: The setting, such as limits.maxContextTokens.
                      type: string
                    from:
                      description: The value before it was lowered.
                      type: integer
                      format: int64
                    to:
                      description: The value in force; the lowest among the workers.
                      type: integer
                      format: int64
              workers:
                description: Up to 32 pods, those that are not ready first.
                type: array
                maxItems: 32
                items:
                  type: object
                  properties:
                    pod:
                      description: The pod's name.
                      type: string
                    role:
                      description: serve, prefill or ffn.
                      type: string
                    stage:
                      description: What the worker says that it is doing.
                      type: string
                    usedMiB:
                      description: The memory that it uses.
                      type: integer
              summary:
                description: Text for the columns of kubectl get.
                type: object
                properties:
                  model:
                    description: The model's name.
                    type: string
                  pods:
                    description: Ready pods of those wanted, in all roles.
                    type: string
                  memory:
                    description: Used and total memory.
                    type: string
                  graphMemory:
                    description: The graphs' pools and logits buffers.
                    type: string
