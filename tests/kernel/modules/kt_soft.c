// SPDX-License-Identifier: GPL-2.0
// Has what modinfo does not show, and names what it does not need: a callback parameter, softdeps and firmware.
#include "announce.h"

static int size;

static int set_size(const char *text, const struct kernel_param *parameter)
{
	return param_set_int(text, parameter);
}
static const struct kernel_param_ops size_ops = {.set = set_size, .get = param_get_int};
module_param_cb(size, &size_ops, &size, 0444);

MODULE_SOFTDEP("pre: kt_base post: kt-first crc7");
MODULE_FIRMWARE("kt/a.bin");
MODULE_FIRMWARE("kt/optional.bin");
ANNOUNCE("soft", 0);
