"""Every generated file: the install methods under config/, and the reference pages under docs/."""
