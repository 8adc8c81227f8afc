"""dependsOn: no driver is unloaded from beneath a dependent, and none is loaded before what it depends on."""


def _has_a_driver(host, policy):
    return any(build.image and build.policy == policy for build in host.modules.values())


class Stacks:
    def __init__(self, wishes):
        self.wishes = wishes
        # As (dependent, dependency). An order holds for the loads that come after the edit that made it.
        self.edges = set()
        # A change that began as one stays one, whatever is edited.
        self._once_stacked = set()

    def edited(self, name, old, new):
        self._once_stacked |= {frozenset((name, lower)) for lower in (old.spec.depends_on if old else ())}
        if not old and new:
            self.edges |= {(name, lower) for lower in new.spec.depends_on if "-" not in name}
        elif not new or new.spec.depends_on != old.spec.depends_on:
            self.edges = set()

    def left_behind(self, name):
        """A driver that outlives its policy has no dependsOn any more."""
        self.edges = {(upper, lower) for upper, lower in self.edges if upper != name}

    def are_one_change(self, one, other):
        """One lies on the other, directly or through a third, or is handing its node over to it."""
        if (
            frozenset((one, other)) in self._once_stacked
            or self.wishes[one].ever_wanted & self.wishes[other].ever_wanted
        ):
            return True
        are_siblings = not self._beneath(one).isdisjoint(self._beneath(other))
        return are_siblings or self._lies_on(one, other) or self._lies_on(other, one)

    def _lies_on(self, upper, lower):
        """Also on a policy that is handing the same driver over to one that it names."""
        named = (self.wishes[name].services for name in self._beneath(upper) if name in self.wishes)
        return any(services & self.wishes[lower].services for services in named if lower in self.wishes)

    def _beneath(self, name):
        direct = self.wishes[name].spec.depends_on if name in self.wishes else []
        return {
            *direct,
            *(lower for each in direct if each in self.wishes for lower in self.wishes[each].spec.depends_on),
        }

    def unloading(self, host, build):
        for upper, lower in self.edges:
            is_beneath = build.image and lower == build.policy and _has_a_driver(host, upper)
            assert not is_beneath, f"{lower} is unloaded from beneath {upper} on {host.name}"

    def loading(self, host, build):
        for upper, lower in self.edges:
            assert upper != build.policy or _has_a_driver(host, lower), f"{upper} loads before {lower} on {host.name}"
