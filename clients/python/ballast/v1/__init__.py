"""The gRPC API: messages and stubs, generated from proto/ when the package is built."""
