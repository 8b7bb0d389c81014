"""The ASGI application: routes, guards, and the sending of answers."""
