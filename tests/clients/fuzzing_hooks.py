import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    # Nobody ever wants its hold.
    if isinstance(case.query, dict) and "until" in case.query:
        case.query["wait_ms"] = 1
    if not isinstance(case.body, dict):
        return
    # It would wait for a scope that it has just leased itself for as long as it asked to.
    if case.path == "/v1/leases":
        case.body.setdefault("ttl_ms", 1)
    if type(case.body.get("wait_ms")) is int:
        case.body["wait_ms"] = min(case.body["wait_ms"], 100)
    # With no command, the other fields would never get past the first check.
    if case.path.endswith(("/exec", "/processes")) and case.body.get("argv") is None:
        case.body.setdefault("command", "echo text")
