"""What the operator keeps in users' clusters, and the only code that encodes or decodes it.

Every later release must open what an earlier one wrote, so stored keys never change their names or meanings. Comments
call what release 0.1.0 wrote format 1, and what 0.2.0 wrote format 2.
"""
