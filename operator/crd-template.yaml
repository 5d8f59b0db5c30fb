# The hand-written part of the CRD: the fields that only a cluster uses, the API server's rules, and the status.
# `make crd` lays `spec` over the schema of the worker's settings (worker/fusegraph/core/settings.py), where a null
# removes a key, and writes the result to crds/ and the chart.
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
    shortNames: [idep]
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
        - {name: Model, type: string, jsonPath: .status.summary.model}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Pods, type: string, jsonPath: .status.summary.pods}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Memory, type: string, jsonPath: .status.summary.memory}
        - {name: MTP, type: integer, jsonPath: .status.mtp.steps}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: URL, type: string, priority: 1, jsonPath: .status.url}
        - {name: Weights, type: string, priority: 1, jsonPath: .status.memory.weightFormat}
        - {name: Graph-Mem, type: string, priority: 1, jsonPath: .status.summary.graphMemory}
        - {name: Shared-Pool, type: boolean, priority: 1, jsonPath: .status.graphs.sharedPool}
        - {name: KV%, type: integer, priority: 1, jsonPath: .status.kv.usedPercent}
        - {name: Accepted, type: string, priority: 1, jsonPath: .status.mtp.acceptedPerRound}
        - {name: Max-Beam, type: integer, priority: 1, jsonPath: .status.beam.maxWidth}
      schema:
        openAPIV3Schema:
          description: A language model served by Fusegraph workers behind an OpenAI-compatible Service.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              description: What to serve, and how. A change replaces the pods unless its field says otherwise.
              x-kubernetes-validations:
                - rule: "!has(self.tensorParallel) || self.gpu.count in [0, self.tensorParallel]"
                  fieldPath: .tensorParallel
                  message: must equal gpu.count, unless that is 0; leave it out, or set both
                - rule: >-
                    !self.?disaggregation.?ffn.hasValue() || (self.?tensorParallel.orValue(1) == 1 &&
                    self.gpu.count <= 1 && self.disaggregation.ffn.?gpu.?count.orValue(0) <= 1)
                  fieldPath: .disaggregation.ffn
                  message: cannot be combined with tensorParallel or a gpu.count above 1
                - rule: >-
                    self.?disaggregation.?prefill.?gpu.?count.orValue(0) in
                    [0, self.?tensorParallel.orValue(self.gpu.count > 0 ? self.gpu.count : 1)]
                  fieldPath: .disaggregation.prefill.gpu.count
                  message: must be 0 or the tensor-parallel size of the decode workers; leave it out to inherit gpu.count
                - rule: >-
                    !self.?disaggregation.?ffn.hasValue() || self.replicas % self.disaggregation.ffn.attentionPerFfn == 0
                  fieldPath: .replicas
                  message: must be a multiple of disaggregation.ffn.attentionPerFfn
              properties:
                replicas:
                  description: The number of workers that clients reach, and the target of /scale. A change replaces no pod.
                  type: integer
                  format: int32
                  minimum: 0
                  default: 1
                idle:
                  description: >-
                    Stop the workers while the model is unused, and start them for the next request, which waits. Unset,
                    they always run. A change replaces no pod.
                  type: object
                  required: [afterSeconds]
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
                model:
                  properties:
                    uri:
                      maxLength: 1024
                      x-kubernetes-validations: &uri-rules
                        - rule: >-
                            self.matches('^hf://[A-Za-z0-9_][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)?/?$') ||
                            self.matches('^pvc://[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?(/.*)?$') ||
                            self.matches('^(s3|gs|az)://[a-z0-9][a-z0-9._-]{1,221}(/.*)?$') || self.startsWith('oci://')
                          message: >-
                            must be hf://org/name or pvc://claim/path, or start with s3://, gs://, az:// or oci://;
                            a revision goes in the field revision
                        - &names-an-image
                          rule: >-
                            !self.startsWith('oci://') ||
                            self.matches('^oci://[A-Za-z0-9.-]+(:[0-9]+)?/[a-z0-9]+([._/-]+[a-z0-9]+)*(:[A-Za-z0-9_][A-Za-z0-9_.-]*)?(@sha256:[0-9a-f]{64})?$')
                          message: must be oci://registry/repository:tag or oci://registry/repository@sha256:digest
                        - &no-query
                          rule: "self.startsWith('pvc://') || !self.matches('[?].*=')"
                          message: cannot have a query; credentials go in model.credentialsSecretRef
                        - &stays-inside
                          rule: "!self.matches('/[.][.](/|$)')"
                          message: must stay inside the claim, so it cannot hold '..'
                    tokenSecretRef:
                      description: The Secret that holds a hub token. Workers get it as HF_TOKEN.
                      type: object
                      required: [name]
                      properties:
                        name: {description: The Secret's name., type: string, minLength: 1, maxLength: 253}
                        key: {description: The entry that holds the token., type: string, minLength: 1, default: token}
                    credentialsSecretRef:
                      description: >-
                        The Secret for reading the model, the draft and the catalog from a bucket or a registry. Its
                        entries become environment variables, and a pull Secret works for oci://. Unset, the pod's own
                        identity is used.
                      type: object
                      required: [name]
                      properties:
                        name: {description: The Secret's name., type: string, minLength: 1, maxLength: 253}
                    cache:
                      description: Where downloads are kept. Unset, each pod downloads the model for itself.
                      type: object
                      required: [claimName]
                      properties:
                        claimName:
                          description: A PersistentVolumeClaim whose root is a hub cache (HF_HUB_CACHE), filled or empty.
                          type: string
                          minLength: 1
                          maxLength: 253
                gpu:
                  properties:
                    count:
                      description: >-
                        GPUs for each worker. 0 runs on the CPU. Outside a cluster, the default is a GPU if there is one.
                      default: 1 # a scheduler cannot be asked for "a GPU if there is one"
                    resourceName:
                      description: The extended resource to ask for, such as a MIG profile.
                      type: string
                      maxLength: 317
                      default: nvidia.com/gpu
                      x-kubernetes-validations: &resource-name-rules
                        - rule: self.matches('^[a-z0-9.-]+/[A-Za-z0-9_.-]+$')
                          message: must be an extended resource's name, such as nvidia.com/gpu
                mtp:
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
                  properties:
                    draft:
                      properties:
                        uri:
                          maxLength: 1024
                          x-kubernetes-validations: *uri-rules
                adapters:
                  properties:
                    claims:
                      description: >-
                        PersistentVolumeClaims to mount for the adapters' pvc:// URIs. Those of the model, the draft and
                        the catalog are mounted already.
                      type: array
                      maxItems: 16
                      items: {type: string, minLength: 1, maxLength: 253}
                    models:
                      x-kubernetes-list-type: map
                      x-kubernetes-list-map-keys: [name]
                      items:
                        properties:
                          name: # the API server's \s knows only ASCII, and a name that a worker refuses would stop its restart
                            pattern: ^[^\s\p{Z},]+$
                          uri: # a pattern, since CEL's budget does not cover the rules of model.uri for a long list
                            maxLength: 1024
                            pattern: ^(pvc://.|(hf|s3|gs|az)://[^/:@?]+(/[^?]*)?$|oci://[^/:@?]+(:[0-9]+)?/[^?]+$)
                beam:
                  properties:
                    catalog:
                      properties:
                        uri:
                          maxLength: 1024
                          x-kubernetes-validations:
                            - rule: >-
                                self.matches('^pvc://[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?/.*[^/]$') ||
                                self.matches('^(s3|gs|az)://[a-z0-9][a-z0-9._-]{1,221}/.*[^/]$') ||
                                self.startsWith('oci://')
                              message: >-
                                must name a file on a claim, such as pvc://items/catalog.jsonl, or a file in a bucket,
                                or start with oci://
                            - *names-an-image
                            - *no-query
                            - *stays-inside
                rollout:
                  description: How pods are replaced. The default needs no spare GPU, and so interrupts a single replica.
                  type: object
                  default: {maxSurge: 0, maxUnavailable: 1} # the rule is checked against this, before other defaults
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
                      description: >-
                        How long a worker may take to become ready before it is restarted. The time starts anew
                        whenever its download advances.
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
                      description: >-
                        Check a changed spec in a pod of its own, before any pod that serves is stopped. Unset, it is
                        true. A change replaces no pod.
                      type: boolean
                    rollBack:
                      description: >-
                        Return to the last spec that served if a changed one cannot start. Unset, it is true. A change
                        replaces no pod.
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
                      enum: [ClusterIP, NodePort, LoadBalancer]
                    annotations:
                      description: The Service's annotations, as a load balancer needs them. A change replaces no pod.
                      type: object
                      additionalProperties: {type: string}
                    inferencePool:
                      description: >-
                        Also make an InferencePool with the Service's name, for an inference gateway. An empty block
                        turns it on. A change replaces no pod.
                      type: object
                      properties:
                        endpointPickerRef:
                          description: The pool's endpoint picker, in the form that it has in an InferencePool.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                    apiKeySecretRef:
                      description: The Secret with the keys that clients must send. Probes, /metrics and /status stay open.
                      type: object
                      required: [name]
                      properties:
                        name: {description: The Secret's name., type: string, minLength: 1, maxLength: 253}
                        key:
                          description: >-
                            The entry that holds the only API key, which has all rights. Unset, each entry is a named
                            key, and changes to the Secret reach running workers.
                          type: string
                          minLength: 1
                    tlsSecretRef:
                      description: >-
                        A TLS Secret. The Service then speaks only HTTPS, and a renewed certificate reaches
                        running workers.
                      type: object
                      required: [name]
                      properties:
                        name: {description: The Secret's name., type: string, minLength: 1, maxLength: 253}
                    corsOrigins:
                      description: The sites whose pages may call the API from a browser, or * for all.
                      type: array
                      maxItems: 64
                      items:
                        type: string
                        maxLength: 300
                        x-kubernetes-validations:
                          - rule: >-
                              self == '*' ||
                              self.matches('(?i)^[a-z][a-z0-9+.-]*://([a-z0-9._-]+|[[][0-9a-f:.]+[]])(:[0-9]{1,5})?/?$')
                            message: must be * or an origin with no path, such as https://chat.example.com
                    networkPolicy:
                      description: >-
                        With disaggregation or tensorParallel, admit anyone to the workers' API port and only this
                        resource's pods to their other ports. A change replaces no pod.
                      type: boolean
                      default: true
                pod:
                  description: Additions to the workers' pods. Each field has the form that it has in a Pod.
                  type: object
                  default: {}
                  properties:
                    image: &image
                      description: The worker's image. Unset, it is the operator's CUDA or CPU image.
                      type: string
                      minLength: 1
                    imagePullSecrets: &imagePullSecrets
                      description: Secrets for pulling the image.
                      type: array
                      items:
                        type: object
                        required: [name]
                        properties:
                          name: {description: The Secret's name., type: string}
                    resources: &resources
                      description: >-
                        The container's requests and limits. The GPU comes from gpu.count. A pod that downloads without
                        model.cache requests 16Gi of ephemeral-storage, or 2Gi on a CPU, unless that is set here.
                        memory.hostCacheMiB and about 5% more are added to the memory.
                      type: object
                      properties:
                        requests:
                          description: What the scheduler reserves.
                          type: object
                          additionalProperties: &quantity
                            x-kubernetes-preserve-unknown-fields: true # 2, 0.5 and "500m" are all quantities
                        limits:
                          description: The most that the container may use.
                          type: object
                          additionalProperties: *quantity
                    shmSize:
                      description: The size of /dev/shm. What is used of it counts as the pod's memory.
                      x-kubernetes-int-or-string: true
                      pattern: &size ^[0-9]+(\.[0-9]+)?([KMGT]i|[kMGT])?$
                      default: 1Gi
                    env: &env
                      description: Environment variables. They override the operator's variables of the same name.
                      type: array
                      x-kubernetes-list-type: map
                      x-kubernetes-list-map-keys: [name]
                      items:
                        type: object
                        required: [name]
                        properties:
                          name: {description: The variable's name., type: string, minLength: 1}
                          value: {description: Its value., type: string}
                          valueFrom:
                            description: Where its value comes from.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                    envFrom: &envFrom
                      description: Secrets and ConfigMaps whose entries become environment variables.
                      type: array
                      items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    initContainers: &initContainers
                      description: Containers that run before the worker, or with restartPolicy Always beside it.
                      type: array
                      items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    volumes: &volumes
                      description: More volumes.
                      type: array
                      maxItems: 64
                      x-kubernetes-list-type: map
                      x-kubernetes-list-map-keys: [name]
                      items:
                        type: object
                        required: [name]
                        x-kubernetes-preserve-unknown-fields: true
                        properties:
                          name:
                            description: The volume's name.
                            type: string
                            maxLength: 63
                            x-kubernetes-validations:
                              - rule: "!self.startsWith('fusegraph-')"
                                message: names that start with fusegraph- are the operator's
                    volumeMounts: &volumeMounts
                      description: More mounts. They override the operator's mounts at the same path.
                      type: array
                      x-kubernetes-list-type: map
                      x-kubernetes-list-map-keys: [mountPath]
                      items:
                        type: object
                        required: [name, mountPath]
                        x-kubernetes-preserve-unknown-fields: true
                        properties:
                          name: {description: The volume's name., type: string}
                          mountPath: {description: Where it appears., type: string}
                    labels: &labels
                      description: More labels. The operator's own cannot be replaced.
                      type: object
                      additionalProperties: {type: string}
                    annotations: &annotations
                      description: More annotations. The operator's own cannot be replaced.
                      type: object
                      additionalProperties: {type: string}
                    nodeSelector: &nodeSelector
                      description: Labels that the node must have.
                      type: object
                      additionalProperties: {type: string}
                    tolerations: &tolerations
                      description: Taints that the pod tolerates.
                      type: array
                      items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    affinity: &affinity
                      description: Node and pod affinity.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    topologySpreadConstraints: &topologySpreadConstraints
                      description: How the pods spread over zones or nodes. Unset, labelSelector is the role's pods.
                      type: array
                      items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    securityContext: &securityContext
                      description: The pod's security context, in place of the default one (fsGroup 65532 with a cache).
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    runtimeClassName: &runtimeClassName {description: The pod's RuntimeClass., type: string}
                    priorityClassName: &priorityClassName {description: The pod's PriorityClass., type: string}
                    serviceAccountName: &serviceAccountName
                      description: The pod's ServiceAccount. Its token is not mounted.
                      type: string
                disaggregation:
                  default: null # a default that is new would replace every running pod
                  properties:
                    prefill:
                      properties:
                        replicas:
                          description: The number of prefill workers; none while replicas is 0. A change replaces no pod.
                          type: integer
                          format: int32
                          minimum: 0
                          default: 1
                        gpu: &role-gpu
                          default: null
                          properties:
                            resourceName:
                              description: The extended resource to ask for.
                              type: string
                              maxLength: 317
                              x-kubernetes-validations: *resource-name-rules
                        pod: &role-pod
                          description: The pods of this role. A field that is set replaces the top-level pod's whole field.
                          type: object
                          properties:
                            image: *image
                            imagePullSecrets: *imagePullSecrets
                            resources: *resources
                            shmSize:
                              description: The size of /dev/shm.
                              x-kubernetes-int-or-string: true
                              pattern: *size
                            env: *env
                            envFrom: *envFrom
                            initContainers: *initContainers
                            volumes: *volumes
                            volumeMounts: *volumeMounts
                            labels: *labels
                            annotations: *annotations
                            nodeSelector: *nodeSelector
                            tolerations: *tolerations
                            affinity: *affinity
                            topologySpreadConstraints: *topologySpreadConstraints
                            securityContext: *securityContext
                            runtimeClassName: *runtimeClassName
                            priorityClassName: *priorityClassName
                            serviceAccountName: *serviceAccountName
                    ffn:
                      properties:
                        gpu: *role-gpu
                        pod: *role-pod
            status:
              description: What the pods and the workers report. What is not measured is absent.
              type: object
              properties:
                observedGeneration: {description: The generation that this status describes., type: integer}
                url: {description: The base URL for OpenAI clients inside the cluster., type: string}
                replicas: {description: Pods of the serve role that are not terminating., type: integer}
                readyReplicas: {description: Pods of the serve role that take requests., type: integer}
                selector: {description: The label selector of the serve role's pods., type: string}
                conditions:
                  description: >-
                    Ready (every role serves this generation), Available (something answers), Fits (in the
                    device's memory) and ImageCurrent (no worker is behind the operator's default image).
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {description: "Ready, Available, Fits or ImageCurrent.", type: string}
                      status: {description: Whether it holds., type: string, enum: ["True", "False", Unknown]}
                      reason: {description: The cause in one word., type: string}
                      message: {description: The cause and how to fix it., type: string}
                      observedGeneration: {description: The generation that it describes., type: integer}
                      lastTransitionTime: {description: When status last changed., type: string, format: date-time}
                served:
                  description: >-
                    The last spec that served. Workers keep it, or return to it, while another is not known to work.
                    Its images are kept until a change replaces the pods.
                  type: object
                  properties:
                    generation: {description: The last generation that had this spec., type: integer}
                    spec: {description: The spec as JSON., type: string}
                    totalMiB:
                      description: The memory of each role's smallest device. A changed spec is checked against it.
                      type: object
                      properties:
                        serve: {description: The serve role's., type: integer}
                        prefill: {description: The prefill role's., type: integer}
                        ffn: {description: The FFN role's., type: integer}
                    revision: {description: A hash of the fields whose change replaces the pods., type: string}
                    image: {description: The serve role's image., type: string}
                    prefillImage: {description: The prefill role's image., type: string}
                    ffnImage: {description: The FFN role's image., type: string}
                candidate:
                  description: A changed spec that has not served yet; absent if there is none.
                  type: object
                  properties:
                    id: {description: A hash of its revision and its images., type: string}
                    state: {description: "Checking, Refused, Starting or RolledBack.", type: string}
                    reason: {description: Why it was refused or rolled back; in one word., type: string}
                    message: {description: That cause and how to fix it., type: string}
                idle:
                  description: How far scaling to zero has come; absent while the workers are in use.
                  type: object
                  properties:
                    state:
                      description: Closing while requests are moved to the activator, and Asleep once no worker is wanted.
                      type: string
                    since: {description: When that state began., type: string, format: date-time}
                peerSecretRenewals:
                  description: How often the peers' Secret was found deleted and made anew, which replaces the pods.
                  type: integer
                memory:
                  description: The memory of the fullest worker. On a CPU, that of its process and its container.
                  type: object
                  properties: &memory
                    device: {description: The device's name., type: string}
                    totalMiB: {description: The device's memory or the container's limit., type: integer}
                    usedMiB: {description: What is in use; the sum of the parts below but hostCacheMiB., type: integer}
                    estimatedMiB: {description: What the worker expected before it loaded anything., type: integer}
                    weightsMiB: {description: The model's weights., type: integer}
                    weightFormat: {description: "The weights' quantization, such as FP8 or INT4, or else their type.", type: string}
                    draftWeightsMiB: {description: The draft model's weights., type: integer}
                    kvCacheMiB: {description: The KV cache., type: integer}
                    recurrentStateMiB: {description: The recurrent state that requests and sessions hold now; absent without such layers., type: integer}
                    scratchMiB: {description: The running requests' tables and the drafts' KV., type: integer}
                    beamMiB: {description: The beams' own KV and tables; also the catalogs., type: integer}
                    graphPoolMiB: {description: The CUDA graphs' pools., type: integer}
                    logitsMiB: {description: The logits buffers., type: integer}
                    handoffMiB: {description: The buffers for handing prompts over., type: integer}
                    adaptersMiB: {description: The slots for LoRA adapters., type: integer}
                    hostCacheMiB: {description: "The KV cache in the host's memory, apart from the device's.", type: integer}
                    otherMiB: {description: "The rest, such as the runtime and its libraries.", type: integer}
                adapters:
                  description: Each adapter of the spec; absent while no worker serves.
                  type: array
                  items:
                    type: object
                    properties:
                      name: {description: The adapter's name., type: string}
                      state: {description: "Ready on every worker, Failed on any, or else Loading.", type: string}
                      message: {description: Why it failed., type: string}
                roles:
                  description: Each role's readiness and memory; absent without disaggregation.
                  type: array
                  maxItems: 3
                  items:
                    type: object
                    properties:
                      name: {description: "serve, prefill or ffn.", type: string}
                      replicas: {description: The pods that the spec asks for., type: integer}
                      readyReplicas: {description: "The role's ready pods, of any revision.", type: integer}
                      memory: {description: The memory of the role's fullest worker., type: object, properties: *memory}
                handoff:
                  description: Prompts handed from prefill to decode since the workers started; summed over them.
                  type: object
                  properties:
                    sent: {description: Handed over by prefill workers., type: integer, format: int64}
                    held: {description: Waiting in prefill workers to be taken., type: integer}
                    received: {description: Taken over by decode workers., type: integer, format: int64}
                    computedLocally: {description: Computed by a decode worker itself., type: integer, format: int64}
                ffn:
                  description: The FFN workers' steps since their start.
                  type: object
                  properties:
                    replayed: {description: Steps that replayed a graph., type: integer, format: int64}
                    eager: {description: Steps that ran eagerly., type: integer, format: int64}
                graphs:
                  description: CUDA graphs as the workers report them.
                  type: object
                  properties:
                    mode: {description: The mode that the workers run in., type: string}
                    captured: {description: Graphs captured by all workers., type: integer}
                    sharedPool: {description: Whether every worker's graphs share one pool., type: boolean}
                    sharedOutputBuffers: {description: Logits buffers that a worker's graphs share., type: integer}
                    bytesPerGraph:
                      description: The memory that one graph takes; the highest among the workers.
                      type: integer
                      format: int64
                    replayPercent: {description: The share of steps that replayed a graph; rounded down., type: integer}
                    evictions: {description: Steps whose graphs were evicted under graphs.maxEntries., type: integer}
                    misses: {description: Evicted steps that were needed and captured again., type: integer}
                    fallbacks:
                      description: Steps that ran eagerly, by cause.
                      type: array
                      items:
                        type: object
                        properties:
                          cause: {description: Why no graph was replayed., type: string}
                          count: {description: How often., type: integer}
                mtp:
                  description: Speculation as the workers report it.
                  type: object
                  properties:
                    method: {description: Where drafts come from., type: string}
                    steps: {description: Tokens drafted in a round; the lowest among the workers., type: integer}
                    activeSteps: {description: What mtp.adaptive has chosen; the lowest among the workers., type: integer}
                    acceptedPerRound: {description: Tokens that a round yields; 1.0 with no draft accepted., type: string}
                beam:
                  description: Beam search as the workers report it.
                  type: object
                  properties:
                    maxWidth: {description: The widest search; the lowest among the workers., type: integer}
                    maxSteps: {description: Output tokens at full width; the lowest among the workers., type: integer}
                    maxRequests: {description: Searches at once on one worker; the lowest among the workers., type: integer}
                    running: {description: Searches that run now on all workers., type: integer}
                    searches: {description: Searches that all workers have finished., type: integer}
                    kvMiB: {description: The part of memory.beamMiB that is KV., type: integer}
                sessions:
                  description: Sessions as the workers report them.
                  type: object
                  properties:
                    open: {description: Sessions that are open on all workers., type: integer}
                    max: {description: Sessions that all workers together can have open., type: integer, format: int64}
                    idleSeconds: {description: The value in force; the lowest among the workers., type: integer, format: int64}
                    residentTokens: {description: Tokens whose state they keep., type: integer, format: int64}
                    bytesPerSession: {description: The fixed memory of one session., type: integer, format: int64}
                    bytesPerToken: {description: The memory of each token in a session., type: integer, format: int64}
                kv:
                  description: The KV caches of all workers.
                  type: object
                  properties:
                    totalTokens: {description: Tokens that they hold when full., type: integer}
                    usedPercent: {description: The share that running requests hold., type: integer}
                limits:
                  description: The limits in force, after unset ones were lowered to fit; the lowest among the workers.
                  type: object
                  properties:
                    maxContextTokens: {description: Prompt and answer together., type: integer}
                    maxBatchSize: {description: Requests that run at once., type: integer}
                    maxPrefillTokens: {description: Prompt tokens in one step., type: integer}
                    maxQueued: {description: Requests that may wait., type: integer}
                    maxRequestsPerKey: {description: Requests that one API key may have open., type: integer, format: int64}
                lowered:
                  description: The unset settings that workers lowered so that the model fits; absent if there are none.
                  type: array
                  items:
                    type: object
                    properties:
                      field: {description: "The setting, such as limits.maxContextTokens.", type: string}
                      from: {description: The value before it was lowered., type: integer, format: int64}
                      to: {description: The value in force; the lowest among the workers., type: integer, format: int64}
                workers:
                  description: Up to 32 pods, those that are not ready first.
                  type: array
                  maxItems: 32
                  items:
                    type: object
                    properties:
                      pod: {description: The pod's name., type: string}
                      role: {description: "serve, prefill or ffn.", type: string}
                      stage: {description: What the worker says that it is doing., type: string}
                      usedMiB: {description: The memory that it uses., type: integer}
                summary:
                  description: Text for the columns of kubectl get.
                  type: object
                  properties:
                    model: {description: The model's name., type: string}
                    pods: {description: "Ready pods of those wanted, in all roles.", type: string}
                    memory: {description: Used and total memory., type: string}
                    graphMemory: {description: The graphs' pools and logits buffers., type: string}
