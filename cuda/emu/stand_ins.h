/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The driver's other calls that queue work on device memory, or check addresses in it. They exist
 * here so that a test can see whether an interposer has caught them: see GM_EMU_TOUCH. Otherwise
 * they fail as not supported.
 */
#ifndef GM_CUDA_EMU_STAND_INS_H
#define GM_CUDA_EMU_STAND_INS_H

/* clang-format off */

/* The sets of spellings that a name can have. */
#define EMU_PTDS(X, name) X(name, (void)) X(name##_ptds, (void))
#define EMU_PTSZ(X, name) X(name, (void)) X(name##_ptsz, (void))
#define EMU_ALL_PTDS(X, name) X(name, (void)) EMU_PTDS(X, name##_v2)
#define EMU_ALL_PTSZ(X, name) X(name, (void)) EMU_PTSZ(X, name##_v2)
#define EMU_BOTH(X, name) EMU_PTSZ(X, name) EMU_PTSZ(X, name##_v2)

#define EMU_V2(X, name) X(name, (void)) X(name##_v2, (void))

#define EMU_CHECKING(X) \
	X(cuGraphAddBatchMemOpNode, (void)) X(cuGraphAddChildGraphNode, (void)) \
	EMU_V2(X, cuGraphAddKernelNode) X(cuGraphAddMemcpyNode, (void)) \
	X(cuGraphAddMemsetNode, (void)) EMU_V2(X, cuGraphAddNode) \
	X(cuGraphBatchMemOpNodeSetParams, (void)) X(cuGraphClone, (void)) \
	X(cuGraphExecBatchMemOpNodeSetParams, (void)) \
	X(cuGraphExecChildGraphNodeSetParams, (void)) EMU_V2(X, cuGraphExecKernelNodeSetParams) \
	X(cuGraphExecMemcpyNodeSetParams, (void)) X(cuGraphExecMemsetNodeSetParams, (void)) \
	X(cuGraphExecNodeSetParams, (void)) EMU_V2(X, cuGraphExecUpdate) \
	EMU_V2(X, cuGraphInstantiate) EMU_PTSZ(X, cuGraphInstantiateWithParams) \
	X(cuGraphKernelNodeSetAttribute, (void)) EMU_V2(X, cuGraphKernelNodeSetParams) \
	X(cuGraphMemcpyNodeSetParams, (void)) X(cuGraphMemsetNodeSetParams, (void)) \
	X(cuGraphNodeSetEnabled, (void)) X(cuGraphNodeSetParams, (void)) EMU_V2(X, cuMemAdvise) \
	EMU_PTSZ(X, cuMemDiscardAndPrefetchBatchAsync) EMU_PTSZ(X, cuMemDiscardBatchAsync) \
	X(cuMemGetAddressRange, (void)) EMU_PTSZ(X, cuMemMapArrayAsync) \
	X(cuMemPoolExportPointer, (void)) EMU_BOTH(X, cuMemPrefetchAsync) \
	EMU_PTSZ(X, cuMemPrefetchBatchAsync) X(cuMemRangeGetAttribute, (void)) \
	X(cuMemRangeGetAttributes, (void)) EMU_PTSZ(X, cuStreamAttachMemAsync) \
	EMU_PTSZ(X, cuStreamSetAttribute) X(cuSurfObjectCreate, (void)) \
	X(cuTensorMapEncodeIm2col, (void)) X(cuTensorMapEncodeIm2colWide, (void)) \
	X(cuTensorMapEncodeTiled, (void)) X(cuTensorMapReplaceAddress, (void)) \
	X(cuTexObjectCreate, (void)) EMU_V2(X, cuTexRefSetAddress) \
	EMU_V2(X, cuTexRefSetAddress2D) X(cuTexRefSetAddress2D_v3, (void))

/* Drivers after CUDA 13.0 have these. */
#define EMU_RECENT(X) \
	EMU_PTSZ(X, cuFabricCpyBatchAsync) X(cuGraphAddNode_v3, (void)) \
	X(cuGraphNodeSetParams_v2, (void)) X(cuMemGetLocationInfo, (void)) \
	EMU_PTSZ(X, cuMemcpy3DWithAttributesAsync) EMU_PTSZ(X, cuMemcpyWithAttributesAsync) \
	X(cuTensorMapSetAllocationClass, (void))

/* These let other devices reach memory. */
#define EMU_SHARING(X) \
	X(cuMemGetHandleForAddressRange, (void)) X(cuMulticastBindAddr, (void)) \
	X(cuPointerSetAttribute, (void))

/* No driver has these. They stand for a later one's new function, and new version of an old one. */
#define EMU_FUTURE(X) X(cuFromTheFuture, (void)) X(cuIpcCloseMemHandle_v99, (void))

#define EMU_STAND_INS(X) \
	EMU_PTSZ(X, cuGraphUpload) X(cuLaunch, (void)) EMU_PTSZ(X, cuLaunchCooperativeKernel) \
	X(cuLaunchCooperativeKernelMultiDevice, (void)) X(cuLaunchGrid, (void)) \
	X(cuLaunchGridAsync, (void)) EMU_PTSZ(X, cuMemBatchDecompressAsync) \
	EMU_ALL_PTDS(X, cuMemcpy2D) EMU_ALL_PTSZ(X, cuMemcpy2DAsync) \
	EMU_ALL_PTDS(X, cuMemcpy2DUnaligned) EMU_ALL_PTDS(X, cuMemcpy3D) \
	EMU_ALL_PTSZ(X, cuMemcpy3DAsync) EMU_BOTH(X, cuMemcpy3DBatchAsync) \
	EMU_PTDS(X, cuMemcpy3DPeer) EMU_PTSZ(X, cuMemcpy3DPeerAsync) \
	EMU_ALL_PTDS(X, cuMemcpyAtoA) EMU_ALL_PTDS(X, cuMemcpyAtoD) \
	EMU_ALL_PTDS(X, cuMemcpyAtoH) EMU_ALL_PTSZ(X, cuMemcpyAtoHAsync) \
	EMU_BOTH(X, cuMemcpyBatchAsync) EMU_ALL_PTDS(X, cuMemcpyDtoA) X(cuMemcpyDtoD, (void)) \
	X(cuMemcpyDtoDAsync, (void)) X(cuMemcpyDtoH, (void)) X(cuMemcpyDtoHAsync, (void)) \
	EMU_ALL_PTDS(X, cuMemcpyHtoA) EMU_ALL_PTSZ(X, cuMemcpyHtoAAsync) \
	X(cuMemcpyHtoD, (void)) X(cuMemcpyHtoDAsync, (void)) EMU_PTDS(X, cuMemcpyPeer) \
	X(cuMemcpyPeerAsync_ptsz, (void)) EMU_ALL_PTDS(X, cuMemsetD16) \
	EMU_PTSZ(X, cuMemsetD16Async) EMU_ALL_PTDS(X, cuMemsetD2D16) \
	EMU_PTSZ(X, cuMemsetD2D16Async) EMU_ALL_PTDS(X, cuMemsetD2D32) \
	EMU_PTSZ(X, cuMemsetD2D32Async) EMU_ALL_PTDS(X, cuMemsetD2D8) \
	EMU_PTSZ(X, cuMemsetD2D8Async) EMU_ALL_PTDS(X, cuMemsetD32) \
	EMU_PTSZ(X, cuMemsetD32Async) X(cuMemsetD8, (void)) EMU_BOTH(X, cuStreamBatchMemOp) \
	EMU_BOTH(X, cuStreamWaitValue32) EMU_BOTH(X, cuStreamWaitValue64) \
	EMU_BOTH(X, cuStreamWriteValue32) EMU_BOTH(X, cuStreamWriteValue64) \
	EMU_CHECKING(X) EMU_RECENT(X) EMU_SHARING(X) EMU_FUTURE(X)

/* clang-format on */

#endif
