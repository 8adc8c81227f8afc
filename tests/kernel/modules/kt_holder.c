// SPDX-License-Identifier: GPL-2.0
#include "announce.h"

extern int kt_main_value;
ANNOUNCE("holder", !kt_main_value);
