"""The HTTP interface as plain ASGI applications, which know nothing of Ray."""
