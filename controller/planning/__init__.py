"""From a snapshot to the writes that it calls for. The controller, the commands and the tests all plan here."""
