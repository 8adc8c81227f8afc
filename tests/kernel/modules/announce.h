/* SPDX-License-Identifier: GPL-2.0 */
// A module that only logs its coming and going. Its init returns `result`.
#include <linux/module.h>

#define ANNOUNCE(name, result) \
	static int __init start(void) { pr_info("kt: load " name "\n"); return result; } \
	static void __exit stop(void) { pr_info("kt: unload " name "\n"); } \
	module_init(start); \
	module_exit(stop); \
	MODULE_LICENSE("GPL")
