"""The `docker` sandbox: a container for each session, on the `docker` SDK.

The SDK is imported only when an engine is first needed.
"""

REMEDY = "start Docker, or point DOCKER_HOST at an engine that you may use"
