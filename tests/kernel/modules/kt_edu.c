// SPDX-License-Identifier: GPL-2.0
// A PCI driver for QEMU's edu device. While it is bound, the device's `probed_by` file names the build.
#include <linux/module.h>
#include <linux/pci.h>

// This register reads back the inverse of what was written to it.
#define LIVENESS 0x04
#define PATTERN 0x12345678u

static ssize_t probed_by_show(struct device *device, struct device_attribute *attribute, char *buffer)
{
	return sysfs_emit(buffer, "%s\n", (char *)dev_get_drvdata(device));
}
static DEVICE_ATTR_RO(probed_by);
static struct attribute *edu_attrs[] = {&dev_attr_probed_by.attr, NULL};
ATTRIBUTE_GROUPS(edu);

static int probe(struct pci_dev *device, const struct pci_device_id *id)
{
	void __iomem *registers;
	int error;

	pr_info("kt_edu: probe " BUILD "\n");
#ifdef FAIL_PROBE
	return -EIO;
#endif
	error = pcim_enable_device(device);
	if (error)
		return error;
	registers = pcim_iomap(device, 0, 0);
	if (!registers)
		return -ENOMEM;
	iowrite32(PATTERN, registers + LIVENESS);
	if (ioread32(registers + LIVENESS) != ~PATTERN)
		return -EIO;
	pci_set_drvdata(device, BUILD);
	return 0;
}

static void remove(struct pci_dev *device)
{
	pr_info("kt_edu: remove " BUILD "\n");
}

static const struct pci_device_id ids[] = {{PCI_DEVICE(0x1234, 0x11e8)}, {}};
MODULE_DEVICE_TABLE(pci, ids);

static struct pci_driver edu = {
	.name = KBUILD_MODNAME,
	.id_table = ids,
	.probe = probe,
	.remove = remove,
	.dev_groups = edu_groups,
};
module_pci_driver(edu);
MODULE_LICENSE("GPL");
