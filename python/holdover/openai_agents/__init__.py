"""A sandbox client for the OpenAI Agents SDK.

sandbox = SandboxRunConfig(
    client=HoldoverSandboxClient(holdover), options=HoldoverSandboxClientOptions(scope="user:alice")
)
await Runner.run(agent, "…", run_config=RunConfig(sandbox=sandbox))
"""

from ._client import HoldoverSandboxClient, HoldoverSandboxClientOptions
from ._session import HoldoverSandboxSession, HoldoverSandboxSessionState

__all__ = [
    "HoldoverSandboxClient",
    "HoldoverSandboxClientOptions",
    "HoldoverSandboxSession",
    "HoldoverSandboxSessionState",
]
