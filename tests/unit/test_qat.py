"""The agent's passthrough against a model of QAT's sysfs files, since QAT has no emulation."""

import errno
import shutil

import pytest

from controller.agent import kvm
from controller.agent.kernel import Failure
from controller.agent.passthrough import Passthrough
from controller.agent.pci import Bus

PF = "0000:6b:00.0"


class QAT(Bus):
    """Follows the kernel's documented rules, and refuses what the kernel would."""

    def __init__(self, root, device="4940"):
        super().__init__(root)
        self.writes, self.lifted, self.device = [], False, device
        for name in ("bus/pci/drivers/vfio-pci", "bus/pci/drivers/4xxx", "groups/1"):
            (root / name).mkdir(parents=True)
        self.add(PF, device, sriov_totalvfs=4, sriov_numvfs=0, sriov_drivers_autoprobe=1)
        self.path(PF, "driver").symlink_to(root / "bus/pci/drivers/4xxx")
        self.path(PF, "qat").mkdir()
        self.set(PF, **{"qat/state": "up", "qat/cfg_services": "dc"})

    def set(self, address, **files):
        for name, value in files.items():
            self.path(address, name).write_text(f"{value}\n")

    def add(self, address, device, **files):
        self.path(address, "").mkdir(parents=True)
        self.path(address, "iommu_group").symlink_to(self.root / "groups/1")
        self.set(address, vendor="0x8086", device=f"0x{device}", driver_override="(null)", enable=0, **files)

    def is_held(self, device):
        return self.read(device, "enable") == "1"

    def load_vfio(self, *, lift_denylist):
        self.lifted |= lift_denylist
        return lift_denylist

    def unload_vfio(self):
        self.lifted = False

    def remove_functions(self):
        for number, vf in enumerate(self.virtual_functions(PF)):
            assert not self.is_held(vf), "this would block until the VM ends"
            shutil.rmtree(self.path(vf, ""))
            self.path(PF, f"virtfn{number}").unlink()
        self.set(PF, sriov_numvfs=0)

    def store(self, path, value):
        address, name = str(path.relative_to(self.root / "bus/pci/devices")).split("/", 1)
        self.writes.append(f"{name}={value}")
        state = self.read(PF, "qat/state")
        if (name == "qat/cfg_services" and (state == "up" or "decomp" in value)) or (name, value) == (
            "qat/state",
            state,
        ):
            raise OSError(errno.EINVAL, "Invalid argument")
        if name == "sriov_numvfs" and value != "0":
            if self.virtual_functions(PF):
                raise OSError(errno.EBUSY, "Device or resource busy")
            for number in range(4):
                self.add(vf := f"0000:6b:00.{number + 1}", f"{int(self.device, 16) + 1:x}", physfn="")
                self.path(PF, f"virtfn{number}").symlink_to(self.path(vf, ""))
            self.set(PF, sriov_numvfs=4, **{"qat/state": "up"})
        elif name == "driver/unbind":
            assert not self.is_held(address), "this would block until the VM ends"
            self.path(address, "driver").unlink()
        elif name == "subsystem/drivers_probe":
            if self.read(address, "driver_override") == "vfio-pci" and (self.device == "4940" or self.lifted):
                self.path(address, "driver").symlink_to(self.root / "bus/pci/drivers/vfio-pci")
        else:
            if (name, value) in (("sriov_numvfs", "0"), ("qat/state", "down")):
                self.remove_functions()
            self.set(address, **{name: ";".join(sorted(value.split(";")))})

    def apply(self, **entry):
        entries = [{"physicalFunction": f"8086:{self.device}", **entry}] if entry else []
        return Passthrough(self, self.root / "record.json").apply(entries)[1]

    def refusal(self, **entry):
        with pytest.raises(Failure) as raised:
            self.apply(**entry)
        return raised.value.reason

    def summary(self):
        bound = sum(self.driver(vf) == "vfio-pci" for vf in self.virtual_functions(PF))
        return self.read(PF, "qat/state"), self.read(PF, "qat/cfg_services"), len(self.virtual_functions(PF)), bound


@pytest.fixture
def qat(tmp_path):
    return QAT(tmp_path)


def test_services_then_functions_and_a_second_run_changes_nothing(qat):
    assert qat.apply(services="sym;asym", virtualFunctions=2) == {"8086:4940": {"bound": 2, "id": "8086:4941"}}
    assert qat.writes[:2] == ["qat/state=down", "qat/cfg_services=sym;asym"]
    assert qat.summary() == ("up", "asym;sym", 4, 2)
    qat.writes.clear()
    qat.apply(services="sym;asym", virtualFunctions=2)
    assert qat.writes == []


def test_removal_undoes_it_all(qat):
    qat.apply(services="sym")
    qat.apply(services="asym")
    qat.apply()
    assert qat.summary() == ("up", "dc", 0, 0) and not (qat.root / "record.json").exists()


def test_removal_leaves_what_the_admin_had_made(qat):
    qat.write(PF, "sriov_numvfs", 4)
    qat.rebind(qat.virtual_functions(PF)[0], "vfio-pci")
    qat.apply(services="dc")
    assert qat.summary() == ("up", "dc", 4, 4)
    qat.apply()
    assert qat.summary() == ("up", "dc", 4, 1)


def test_a_function_that_a_vm_holds_is_never_touched(qat):
    qat.apply(virtualFunctions=2)
    qat.set(qat.virtual_functions(PF)[1], enable=1)
    qat.writes.clear()
    assert qat.refusal(services="sym") == qat.refusal(virtualFunctions=1) == qat.refusal() == "DeviceBusy"
    assert qat.writes == []
    assert qat.apply(virtualFunctions=3)["8086:4940"]["bound"] == 3


def test_services_that_the_kernel_refuses_leave_the_device_up(qat):
    assert qat.refusal(services="decomp") == "DeviceRefused"
    assert qat.summary() == ("up", "dc", 0, 0)


def test_a_denylisted_generation_needs_consent(tmp_path):
    qat = QAT(tmp_path, "37c8")
    assert (qat.refusal(virtualFunctions=4), qat.writes) == ("Denylisted", [])
    assert qat.apply(allowDenylisted=True)["8086:37c8"]["bound"] == 4
    qat.apply()
    assert not qat.lifted


def test_a_group_with_no_real_iommu_is_refused(qat):
    (qat.root / "groups/1/name").write_text("vfio-noiommu\n")
    assert (qat.refusal(virtualFunctions=1), qat.writes) == ("NoIOMMU", [])


@pytest.mark.parametrize(
    ("flags", "line", "module", "installed", "reason"),
    [
        (set(), "x86/cpu: VMX (outside TXT) disabled by BIOS", "", False, "DisabledInFirmware"),
        (
            {"vmx"},
            "kvm_intel: VMX not enabled (by BIOS) in MSR_IA32_FEAT_CTL on CPU 0",
            "kvm_intel",
            True,
            "DisabledInFirmware",
        ),
        (set(), "SVM disabled (by BIOS) in MSR_VM_CR", "", False, "DisabledInFirmware"),
        ({"svm"}, "kvm: disabled by bios", "kvm_amd", True, "DisabledInFirmware"),
        ({"hypervisor"}, "", "", False, "NoCPUSupport"),
        ({"svm"}, "", "kvm_amd", False, "KVMModuleMissing"),
        ({"svm"}, "KVM is unsupported when running as an SEV guest", "kvm_amd", True, "KVMUnavailable"),
    ],
)
def test_why_kvm_is_missing(flags, line, module, installed, reason):
    assert kvm.cause(flags, [line], module, installed)[0] == reason
