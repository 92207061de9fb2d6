/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GM_COMMON_ALIGN_H
#define GM_COMMON_ALIGN_H

/* Every file's device memory begins on a multiple of this, as memory from cuMemAlloc() does. */
#define GM_DATA_ALIGN 256u

#endif
