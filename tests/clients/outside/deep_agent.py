"""A deep agent with a scripted model. It prints the version of deepagents, and the tools' answers."""

import deepagents
from holdover import Holdover
from holdover.langchain import HoldoverSandbox
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage


class Scripted(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self


def turn(backend, *calls):
    steps = [AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}]) for name, args in calls]
    agent = deepagents.create_deep_agent(Scripted(messages=iter([*steps, "done"])), backend=backend)
    for message in agent.invoke({"messages": ["go"]})["messages"]:
        if isinstance(message, ToolMessage):
            print(message.name, message.status, repr(message.text))


print(deepagents.__version__)
with Holdover() as holdover:
    path = {"file_path": "/workspace/notes"}
    backend = HoldoverSandbox(holdover, "a")
    turn(
        backend,
        ("write_file", path | {"content": "one"}),
        ("edit_file", path | {"old_string": "one", "new_string": "two"}),
    )
    holdover.stop("a")
    with backend:
        search = ("grep", {"pattern": "two", "path": "/workspace"})
        turn(
            backend,
            ("execute", {"command": "cat notes >&2"}),
            ("read_file", path),
            ("ls", {"path": "/workspace"}),
            search,
        )
