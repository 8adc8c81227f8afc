"""The handler of each phase, and the parts that they share.

A handler returns at the first rule that applies, with that rule's reason. A helper that returns `Transition | None` is
one such rule, and None means that it does not apply.
"""
