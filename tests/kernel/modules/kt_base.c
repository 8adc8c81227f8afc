// SPDX-License-Identifier: GPL-2.0
#include "announce.h"

int kt_base_value = 1;
EXPORT_SYMBOL(kt_base_value);
ANNOUNCE("base", 0);
