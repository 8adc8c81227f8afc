"""Entries of spec.operands, and hooks, that the lab's kubelet can run."""

FPGA = "example.com/fpga"


def operand(name, tag="v1", volumes=(), **fields):
    """The simulated kubelet objects if a driver is unloaded under `uses: gpu`."""
    container = {"name": "main", "image": f"r.example.com/{name}:{tag}"}
    if "resources" in fields:
        container["env"] = [{"name": "OFFERS", "value": FPGA}]
    if "role" in fields:
        container["readinessProbe"] = {"exec": {"command": ["true"]}}
    template = {"metadata": {"labels": {"uses": "gpu"}}, "spec": {"containers": [container], "volumes": [*volumes]}}
    return {"name": name, **fields, "template": template}


def libraries(tag="v1"):
    return operand("libraries", tag, role="Driver")


def plugin(tag="v1", **fields):
    return operand("plugin", tag, resources=[FPGA], **fields)


def hook(name):
    return {"image": f"r.example.com/hook:{name}"}
