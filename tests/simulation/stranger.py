"""Someone else's KMM Module for the GPU driver, made beside a policy's. Its worker finds that loaded, and exits 0."""

from controller.loaders.kmm.modules import Module
from controller.loaders.kmm.reading import Entry, NodeModule
from tests.simulation import kernel

NAME, SELECTOR = ("vendor", "xe"), {"vendor": "yes"}


class Stranger:
    def __init__(self, world, policy):
        """`policy` is the one that takes it over, and so answers for its unloads."""
        self.world, self.policy = world, policy
        everywhere = (("", "."),)
        self.module = Module(*NAME, "uid", SELECTOR, [], frozenset({"xe"}), everywhere, False, "", frozenset(), 0.0)

    def patch(self, body):
        module, spec = self.module, body["spec"]
        marks = dict.fromkeys(module.marks, True) | body["metadata"]["annotations"]
        self.module = module._replace(
            selector={key: value for key, value in (module.selector | spec.get("selector", {})).items() if value},
            tolerations=spec.get("tolerations", module.tolerations),
            marks=frozenset(key for key, value in marks.items() if value),
            changed=self.world.now,
        )
        for host in self.world.hosts.values():
            host.stirred = self.world.changed = True

    def sync_host(self, host):
        is_selected = self.module.would_load_on(host.node)
        if is_selected == (NAME in host.kmm) or self.world.dawdles(host):
            return
        if is_selected:
            entry = Entry("", host.node.kernel, "vendor/xe:1", "xe", (), (), (), "")
            host.kmm = host.kmm | {NAME: NodeModule(entry, entry, host.node.boot)}
        else:
            kernel.unload(self.world, host, "xe", self.policy)
            host.kmm = {key: value for key, value in host.kmm.items() if key != NAME}
        self.world.changed = True
