"""Receivers of OpenTelemetry's protocol: the SDK's own for HTTP, and for gRPC the service that its definitions give."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.server.serving import eventually
from tests.support.packages import installed


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        sys.path.append(str(installed("opentelemetry-test-utils==0.66b2")))  # it pins one version of the SDK
        from opentelemetry.test._otlp_test_server import OtlpProtoTestServer

        self._received = []
        self._http, self._grpc = OtlpProtoTestServer(), grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, self._grpc)

    def __enter__(self):
        self._ports = {"http/protobuf": self._http.start().port, "grpc": self._grpc.add_insecure_port("127.0.0.1:0")}
        self._grpc.start()
        return self

    def __exit__(self, *error):
        self._http.stop()
        self._grpc.stop(None)

    def Export(self, request, context):
        for of in request.resource_spans:
            self._received += [(of.resource, span) for scope in of.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def environment(self, protocol="http/protobuf"):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._ports[protocol]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "no_proxy": "127.0.0.1",
        }

    def received(self):
        """Each span so far, after its resource."""
        self._received += [(each.resource, each.span) for each in self._http.drain_spans()]
        return self._received

    def spans(self, trace_id, count):
        """A trace's spans in the order of their starts, once there are so many."""

        def found():
            spans = [span for _, span in self.received() if span.trace_id.hex() == trace_id]
            return len(spans) >= count and sorted(spans, key=lambda span: span.start_time_unix_nano)

        return eventually(found)


def attributes(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}
