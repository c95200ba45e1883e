import pytest
from holdover import Holdover
from holdover.langchain import HoldoverSandbox
from langchain_tests.integration_tests import SandboxIntegrationTests


class TestHoldover(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Holdover() as holdover:
            yield HoldoverSandbox(holdover, "langchain")
