from controller.install import olm_v1


def test_only_the_unchecked_extension_turns_off_the_check_of_the_crd():
    usual, unchecked = olm_v1.extension("catalog:1"), olm_v1.extension("catalog:1", checked=False)
    assert unchecked[-1]["spec"].pop("install") == {"preflight": {"crdUpgradeSafety": {"enforcement": "None"}}}
    assert usual == unchecked
