// SPDX-License-Identifier: GPL-2.0
// Nothing links to this one, so only modulesLoadingOrder loads it.
#include "announce.h"

#ifdef FAIL_FIRST
ANNOUNCE("first", -EIO);
#else
ANNOUNCE("first", 0);
#endif
