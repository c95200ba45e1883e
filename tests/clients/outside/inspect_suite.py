import asyncio

import pytest
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *


@pytest.fixture(scope="module")
def sandbox_env():
    provider = registry_find_sandboxenv("holdover")
    environments = asyncio.run(provider.sample_init("self_check", None, {}))
    yield environments["default"]
    asyncio.run(provider.sample_cleanup("self_check", None, environments, False))
