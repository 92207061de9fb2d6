// SPDX-License-Identifier: Apache-2.0
/* The calls of stand_ins.h, and the write that a test can have any such call make. */
#include "cuda/emu/emu.h"

__thread struct emu_copy emu_touch;

void gpumem_emu_touch(CUdeviceptr address, unsigned char value)
{
	emu_touch = (struct emu_copy){
		.direction = GM_EMU_FILL, .to = address, .value = value, .size = 1
	};
}

CUresult emu_touch_submit(void)
{
	const struct emu_copy copy = emu_touch;

	emu_touch.size = 0;
	return emu_copy_submit(copy, CU_STREAM_LEGACY,
			       false); /* NOLINT(performance-no-int-to-ptr) */
}

static CUresult touch(void)
{
	EMU_ENTER(STAND_IN);
	return emu_touch_submit();
}

/* It takes no lock to fail, so a benchmark can time an interposer alone. */
static CUresult stand_in(void)
{
	return emu_touch.size ? touch() : CUDA_ERROR_NOT_SUPPORTED;
}

#define DEFINE(name, parameters)   \
	CUresult name parameters   \
	{                          \
		return stand_in(); \
	}
EMU_STAND_INS(DEFINE)
