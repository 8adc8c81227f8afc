"""The two loaders. Each builds its objects and says what it shows of a node; neither decides anything."""
