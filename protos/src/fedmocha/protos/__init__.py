"""The wire format: gRPC services, their generated stubs and the codec."""
