"""The settings of the operator's Jobs that do not reach the builds which KMM makes by itself."""

from collections.abc import Iterator

from api import kinds
from controller.drivers.revision import Revision
from controller.loaders.build_jobs import AUTHORITIES, PROXY_VARIABLES
from controller.loaders.kmm.reading import KMM
from controller.objects.context import PlanContext
from controller.objects.effects import Warn


def ignored_by_kmm(context: PlanContext, revision: Revision) -> Iterator[Warn]:
    asked, snapshot = context.policy.spec.kernel_module, context.snapshot
    if revision.loader != KMM or not asked or not asked.makes_images or asked.push_secret:
        return
    signs = any(mapping.sign for mapping in asked.kernel_mappings)
    is_ignored = {
        "kernelModule.buildLimits": asked.build_limits,
        # It signs on any node that has the driver.
        "kernelModule.buildNodeSelector": asked.build_node_selector and signs,
        f"ConfigMap {AUTHORITIES}": snapshot.get(kinds.CONFIG_MAP, AUTHORITIES),
        **{name: snapshot.settings.build_variables.get(name) for name in PROXY_VARIABLES},
        "kmod-operator rebuild": context.policy.rebuild,
    }
    for subject in filter(is_ignored.get, is_ignored):
        yield Warn(
            "IgnoredByKMM", f"KMM builds and signs this policy's images, and does not follow {subject}.", subject
        )
