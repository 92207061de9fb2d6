/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Every function of the driver, by exact name, in one class each. tests/run/classes.py fails if
 * cuda.h has one that is missing here. A number is the first CUDA version for which
 * cuGetProcAddress() gives that spelling.
 */
#ifndef GM_PRELOAD_CLASSES_H
#define GM_PRELOAD_CLASSES_H

/* The newest CUDA whose functions are all here. */
#define GM_KNOWN_VERSION 13050

/* clang-format off */

/* Ours: each has a hook of its own. */
#define GM_OURS(X) \
	X(cuGetProcAddress, 11030) X(cuGetProcAddress_v2, 12000) X(cuMemAlloc_v2, 3020) \
	X(cuMemAllocPitch_v2, 3020) X(cuMemFree_v2, 3020) X(cuMemAllocAsync, 11020) \
	X(cuMemAllocAsync_ptsz, 11020) X(cuMemAllocFromPoolAsync, 11020) \
	X(cuMemAllocFromPoolAsync_ptsz, 11020) X(cuMemFreeAsync, 11020) \
	X(cuMemFreeAsync_ptsz, 11020) X(cuMemPoolCreate, 11020) X(cuMemPoolDestroy, 11020) \
	X(cuMemPoolGetAttribute, 11020) X(cuMemPoolSetAttribute, 11020) \
	X(cuMemPoolSetAccess, 11020) X(cuMemPoolTrimTo, 11020) X(cuMemCreate, 10020) \
	X(cuMemRelease, 10020) X(cuMemMap, 10020) X(cuMemUnmap, 10020) X(cuMemSetAccess, 10020) \
	X(cuMemAddressFree, 10020) X(cuMemRetainAllocationHandle, 11000) \
	X(cuMemGetAllocationPropertiesFromHandle, 10020) X(cuMemExportToShareableHandle, 10020) \
	X(cuMemImportFromShareableHandle, 10020) X(cuMemGetHandleForAddressRange, 11070) \
	X(cuMulticastBindAddr, 12010) X(cuMulticastBindAddr_v2, 13010) \
	X(cuMulticastBindMem, 12010) X(cuMulticastBindMem_v2, 13010) \
	X(cuLogicalEndpointBindMem, 13030) X(cuLogicalEndpointBindAddr, 13030) \
	X(cuIpcGetMemHandle, 4010) X(cuIpcOpenMemHandle, 4010) X(cuIpcOpenMemHandle_v2, 11000) \
	X(cuIpcCloseMemHandle, 4010) X(cuMemGetAddressRange_v2, 3020) \
	X(cuPointerGetAttribute, 4000) X(cuPointerGetAttributes, 7000) \
	X(cuPointerSetAttribute, 6000) X(cuMemGetInfo_v2, 3020) X(cuDeviceTotalMem_v2, 3020) \
	X(cuCtxCreate, 2000) X(cuCtxCreate_v2, 3020) X(cuCtxCreate_v3, 11040) \
	X(cuCtxCreate_v4, 12050) X(cuCtxDestroy, 2000) X(cuCtxDestroy_v2, 4000) \
	X(cuCtxEnablePeerAccess, 4000) X(cuDevicePrimaryCtxRetain, 7000) \
	X(cuDevicePrimaryCtxReset, 7000) X(cuDevicePrimaryCtxReset_v2, 11000) \
	X(cuStreamEndCapture, 10000) X(cuStreamEndCapture_ptsz, 10000) \
	X(cuStreamDestroy, 2000) X(cuStreamDestroy_v2, 4000)

/* These begin a graph capture, which is one use until it ends. See capture.c. */
#define GM_CAPTURING(X) \
	X(cuStreamBeginCapture, 10000) X(cuStreamBeginCapture_ptsz, 10000) \
	X(cuStreamBeginCapture_v2, 10010) X(cuStreamBeginCapture_v2_ptsz, 10010) \
	X(cuStreamBeginCaptureToGraph, 12030) X(cuStreamBeginCaptureToGraph_ptsz, 12030) \
	X(cuStreamBeginRecaptureToGraph, 13030) X(cuStreamBeginRecaptureToGraph_ptsz, 13030)

/* After one of these we cannot tell when unmapping is safe, so all memory is held firmly. */
#define GM_FIRMING(X) \
	X(cuStreamBeginCaptureToCig, 13010) X(cuStreamBeginCaptureToCig_ptsz, 13010) \
	X(cuCtxDetach, 2000)

/* These take the driver's own memory, of a size that we do not work out, and may need room. */
#define GM_ROOMY(X) \
	X(cuArrayCreate_v2, 3020) X(cuArray3DCreate_v2, 3020) X(cuMipmappedArrayCreate, 5000)

/* Gated: these queue work on device memory, or check addresses in it. */
#define GM_GATED(X) \
	X(cuFabricCpyBatchAsync) X(cuFabricCpyBatchAsync_ptsz) X(cuGraphAddBatchMemOpNode) \
	X(cuGraphAddChildGraphNode) X(cuGraphAddKernelNode) X(cuGraphAddKernelNode_v2) \
	X(cuGraphAddMemcpyNode) X(cuGraphAddMemsetNode) X(cuGraphAddNode) X(cuGraphAddNode_v2) \
	X(cuGraphAddNode_v3) X(cuGraphBatchMemOpNodeSetParams) X(cuGraphClone) \
	X(cuGraphExecBatchMemOpNodeSetParams) X(cuGraphExecChildGraphNodeSetParams) \
	X(cuGraphExecKernelNodeSetParams) X(cuGraphExecKernelNodeSetParams_v2) \
	X(cuGraphExecMemcpyNodeSetParams) X(cuGraphExecMemsetNodeSetParams) \
	X(cuGraphExecNodeSetParams) X(cuGraphExecUpdate) X(cuGraphExecUpdate_v2) \
	X(cuGraphInstantiate) X(cuGraphInstantiateWithFlags) X(cuGraphInstantiateWithParams) \
	X(cuGraphInstantiateWithParams_ptsz) X(cuGraphInstantiate_v2) \
	X(cuGraphKernelNodeSetAttribute) X(cuGraphKernelNodeSetParams) \
	X(cuGraphKernelNodeSetParams_v2) X(cuGraphLaunch) X(cuGraphLaunch_ptsz) \
	X(cuGraphMemcpyNodeSetParams) X(cuGraphMemsetNodeSetParams) X(cuGraphNodeSetEnabled) \
	X(cuGraphNodeSetParams) X(cuGraphNodeSetParams_v2) X(cuGraphUpload) \
	X(cuGraphUpload_ptsz) X(cuLaunch) X(cuLaunchCooperativeKernel) \
	X(cuLaunchCooperativeKernelMultiDevice) X(cuLaunchCooperativeKernel_ptsz) \
	X(cuLaunchGrid) X(cuLaunchGridAsync) X(cuLaunchKernel) X(cuLaunchKernelEx) \
	X(cuLaunchKernelEx_ptsz) X(cuLaunchKernel_ptsz) X(cuMemAdvise) X(cuMemAdvise_v2) \
	X(cuMemBatchDecompressAsync) X(cuMemBatchDecompressAsync_ptsz) \
	X(cuMemDiscardAndPrefetchBatchAsync) X(cuMemDiscardAndPrefetchBatchAsync_ptsz) \
	X(cuMemDiscardBatchAsync) X(cuMemDiscardBatchAsync_ptsz) X(cuMemGetAccess) \
	X(cuMemGetAddressRange) X(cuMemGetLocationInfo) X(cuMemMapArrayAsync) \
	X(cuMemMapArrayAsync_ptsz) X(cuMemPoolExportPointer) X(cuMemPrefetchAsync) \
	X(cuMemPrefetchAsync_ptsz) X(cuMemPrefetchAsync_v2) X(cuMemPrefetchAsync_v2_ptsz) \
	X(cuMemPrefetchBatchAsync) X(cuMemPrefetchBatchAsync_ptsz) X(cuMemRangeGetAttribute) \
	X(cuMemRangeGetAttributes) X(cuMemcpy) X(cuMemcpy2D) X(cuMemcpy2DAsync) \
	X(cuMemcpy2DAsync_v2) X(cuMemcpy2DAsync_v2_ptsz) X(cuMemcpy2DUnaligned) \
	X(cuMemcpy2DUnaligned_v2) X(cuMemcpy2DUnaligned_v2_ptds) X(cuMemcpy2D_v2) \
	X(cuMemcpy2D_v2_ptds) X(cuMemcpy3D) X(cuMemcpy3DAsync) X(cuMemcpy3DAsync_v2) \
	X(cuMemcpy3DAsync_v2_ptsz) X(cuMemcpy3DBatchAsync) X(cuMemcpy3DBatchAsync_ptsz) \
	X(cuMemcpy3DBatchAsync_v2) X(cuMemcpy3DBatchAsync_v2_ptsz) X(cuMemcpy3DPeer) \
	X(cuMemcpy3DPeerAsync) X(cuMemcpy3DPeerAsync_ptsz) X(cuMemcpy3DPeer_ptds) \
	X(cuMemcpy3DWithAttributesAsync) X(cuMemcpy3DWithAttributesAsync_ptsz) X(cuMemcpy3D_v2) \
	X(cuMemcpy3D_v2_ptds) X(cuMemcpyAsync) X(cuMemcpyAsync_ptsz) X(cuMemcpyAtoA) \
	X(cuMemcpyAtoA_v2) X(cuMemcpyAtoA_v2_ptds) X(cuMemcpyAtoD) X(cuMemcpyAtoD_v2) \
	X(cuMemcpyAtoD_v2_ptds) X(cuMemcpyAtoH) X(cuMemcpyAtoHAsync) X(cuMemcpyAtoHAsync_v2) \
	X(cuMemcpyAtoHAsync_v2_ptsz) X(cuMemcpyAtoH_v2) X(cuMemcpyAtoH_v2_ptds) \
	X(cuMemcpyBatchAsync) X(cuMemcpyBatchAsync_ptsz) X(cuMemcpyBatchAsync_v2) \
	X(cuMemcpyBatchAsync_v2_ptsz) X(cuMemcpyDtoA) X(cuMemcpyDtoA_v2) X(cuMemcpyDtoA_v2_ptds) \
	X(cuMemcpyDtoD) X(cuMemcpyDtoDAsync) X(cuMemcpyDtoDAsync_v2) \
	X(cuMemcpyDtoDAsync_v2_ptsz) X(cuMemcpyDtoD_v2) X(cuMemcpyDtoD_v2_ptds) X(cuMemcpyDtoH) \
	X(cuMemcpyDtoHAsync) X(cuMemcpyDtoHAsync_v2) X(cuMemcpyDtoHAsync_v2_ptsz) \
	X(cuMemcpyDtoH_v2) X(cuMemcpyDtoH_v2_ptds) X(cuMemcpyHtoA) X(cuMemcpyHtoAAsync) \
	X(cuMemcpyHtoAAsync_v2) X(cuMemcpyHtoAAsync_v2_ptsz) X(cuMemcpyHtoA_v2) \
	X(cuMemcpyHtoA_v2_ptds) X(cuMemcpyHtoD) X(cuMemcpyHtoDAsync) X(cuMemcpyHtoDAsync_v2) \
	X(cuMemcpyHtoDAsync_v2_ptsz) X(cuMemcpyHtoD_v2) X(cuMemcpyHtoD_v2_ptds) X(cuMemcpyPeer) \
	X(cuMemcpyPeerAsync) X(cuMemcpyPeerAsync_ptsz) X(cuMemcpyPeer_ptds) \
	X(cuMemcpyWithAttributesAsync) X(cuMemcpyWithAttributesAsync_ptsz) X(cuMemcpy_ptds) \
	X(cuMemsetD16) X(cuMemsetD16Async) X(cuMemsetD16Async_ptsz) X(cuMemsetD16_v2) \
	X(cuMemsetD16_v2_ptds) X(cuMemsetD2D16) X(cuMemsetD2D16Async) X(cuMemsetD2D16Async_ptsz) \
	X(cuMemsetD2D16_v2) X(cuMemsetD2D16_v2_ptds) X(cuMemsetD2D32) X(cuMemsetD2D32Async) \
	X(cuMemsetD2D32Async_ptsz) X(cuMemsetD2D32_v2) X(cuMemsetD2D32_v2_ptds) X(cuMemsetD2D8) \
	X(cuMemsetD2D8Async) X(cuMemsetD2D8Async_ptsz) X(cuMemsetD2D8_v2) \
	X(cuMemsetD2D8_v2_ptds) X(cuMemsetD32) X(cuMemsetD32Async) X(cuMemsetD32Async_ptsz) \
	X(cuMemsetD32_v2) X(cuMemsetD32_v2_ptds) X(cuMemsetD8) X(cuMemsetD8Async) \
	X(cuMemsetD8Async_ptsz) X(cuMemsetD8_v2) X(cuMemsetD8_v2_ptds) X(cuStreamAttachMemAsync) \
	X(cuStreamAttachMemAsync_ptsz) X(cuStreamBatchMemOp) X(cuStreamBatchMemOp_ptsz) \
	X(cuStreamBatchMemOp_v2) X(cuStreamBatchMemOp_v2_ptsz) X(cuStreamSetAttribute) \
	X(cuStreamSetAttribute_ptsz) X(cuStreamWaitValue32) X(cuStreamWaitValue32_ptsz) \
	X(cuStreamWaitValue32_v2) X(cuStreamWaitValue32_v2_ptsz) X(cuStreamWaitValue64) \
	X(cuStreamWaitValue64_ptsz) X(cuStreamWaitValue64_v2) X(cuStreamWaitValue64_v2_ptsz) \
	X(cuStreamWriteValue32) X(cuStreamWriteValue32_ptsz) X(cuStreamWriteValue32_v2) \
	X(cuStreamWriteValue32_v2_ptsz) X(cuStreamWriteValue64) X(cuStreamWriteValue64_ptsz) \
	X(cuStreamWriteValue64_v2) X(cuStreamWriteValue64_v2_ptsz) X(cuSurfObjectCreate) \
	X(cuTensorMapEncodeIm2col) X(cuTensorMapEncodeIm2colWide) X(cuTensorMapEncodeTiled) \
	X(cuTensorMapReplaceAddress) X(cuTensorMapSetAllocationClass) X(cuTexObjectCreate) \
	X(cuTexRefSetAddress) X(cuTexRefSetAddress2D) X(cuTexRefSetAddress2D_v2) \
	X(cuTexRefSetAddress2D_v3) X(cuTexRefSetAddress_v2)

/* Harmless: these work whether or not the program's memory is mapped. */
#define GM_HARMLESS(X) \
	X(cuArray3DCreate) X(cuArray3DGetDescriptor) X(cuArray3DGetDescriptor_v2) \
	X(cuArrayCreate) X(cuArrayDestroy) X(cuArrayGetDescriptor) X(cuArrayGetDescriptor_v2) \
	X(cuArrayGetMemoryRequirements) X(cuArrayGetPlane) X(cuArrayGetSparseProperties) \
	X(cuCheckpointOperationComplete) X(cuCheckpointProcessCheckpoint) \
	X(cuCheckpointProcessGetRestoreThreadId) X(cuCheckpointProcessGetState) \
	X(cuCheckpointProcessLock) X(cuCheckpointProcessRestore) X(cuCheckpointProcessUnlock) \
	X(cuCoredumpDeregisterCompleteCallback) X(cuCoredumpDeregisterStartCallback) \
	X(cuCoredumpGetAttribute) X(cuCoredumpGetAttributeGlobal) \
	X(cuCoredumpRegisterCompleteCallback) X(cuCoredumpRegisterStartCallback) \
	X(cuCoredumpSetAttribute) X(cuCoredumpSetAttributeGlobal) X(cuCtxAttach) \
	X(cuCtxDisablePeerAccess) X(cuCtxFromGreenCtx) X(cuCtxGetApiVersion) \
	X(cuCtxGetCacheConfig) X(cuCtxGetCurrent) X(cuCtxGetDevResource) X(cuCtxGetDevice) \
	X(cuCtxGetDevice_v2) X(cuCtxGetExecAffinity) X(cuCtxGetFlags) X(cuCtxGetId) \
	X(cuCtxGetLimit) X(cuCtxGetSharedMemConfig) X(cuCtxGetStreamPriorityRange) \
	X(cuCtxPopCurrent) X(cuCtxPopCurrent_v2) X(cuCtxPushCurrent) X(cuCtxPushCurrent_v2) \
	X(cuCtxRecordEvent) X(cuCtxResetPersistingL2Cache) X(cuCtxSetCacheConfig) \
	X(cuCtxSetCurrent) X(cuCtxSetFlags) X(cuCtxSetLimit) X(cuCtxSetSharedMemConfig) \
	X(cuCtxSynchronize) X(cuCtxSynchronize_v2) X(cuCtxWaitEvent) X(cuDestroyExternalMemory) \
	X(cuDestroyExternalSemaphore) X(cuDevResourceGenerateDesc) X(cuDevSmResourceSplit) \
	X(cuDevSmResourceSplitByCount) X(cuDeviceCanAccessPeer) X(cuDeviceComputeCapability) \
	X(cuDeviceGet) X(cuDeviceGetAttribute) X(cuDeviceGetByPCIBusId) \
	X(cuDeviceGetCliqueCount) X(cuDeviceGetCliqueInfo) X(cuDeviceGetCount) \
	X(cuDeviceGetDefaultMemPool) X(cuDeviceGetDevResource) X(cuDeviceGetExecAffinitySupport) \
	X(cuDeviceGetFabricClusterUuid) X(cuDeviceGetGraphMemAttribute) \
	X(cuDeviceGetHostAtomicCapabilities) X(cuDeviceGetLuid) X(cuDeviceGetMemPool) \
	X(cuDeviceGetName) X(cuDeviceGetNvSciSyncAttributes) X(cuDeviceGetP2PAtomicCapabilities) \
	X(cuDeviceGetP2PAttribute) X(cuDeviceGetPCIBusId) X(cuDeviceGetProperties) \
	X(cuDeviceGetTexture1DLinearMaxWidth) X(cuDeviceGetUuid) X(cuDeviceGetUuid_v2) \
	X(cuDeviceGraphMemTrim) X(cuDevicePrimaryCtxGetState) X(cuDevicePrimaryCtxRelease) \
	X(cuDevicePrimaryCtxRelease_v2) X(cuDevicePrimaryCtxSetFlags) \
	X(cuDevicePrimaryCtxSetFlags_v2) X(cuDeviceRegisterAsyncNotification) \
	X(cuDeviceSetGraphMemAttribute) X(cuDeviceSetMemPool) X(cuDeviceTotalMem) \
	X(cuDeviceUnregisterAsyncNotification) X(cuDriverGetVersion) \
	X(cuEGLStreamConsumerAcquireFrame) X(cuEGLStreamConsumerConnect) \
	X(cuEGLStreamConsumerConnectWithFlags) X(cuEGLStreamConsumerDisconnect) \
	X(cuEGLStreamConsumerReleaseFrame) X(cuEGLStreamProducerConnect) \
	X(cuEGLStreamProducerDisconnect) X(cuEGLStreamProducerPresentFrame) \
	X(cuEGLStreamProducerReturnFrame) X(cuEventCreate) X(cuEventCreateFromEGLSync) \
	X(cuEventDestroy) X(cuEventDestroy_v2) X(cuEventElapsedTime) X(cuEventElapsedTime_v2) \
	X(cuEventQuery) X(cuEventRecord) X(cuEventRecordWithFlags) \
	X(cuEventRecordWithFlags_ptsz) X(cuEventRecord_ptsz) X(cuEventSynchronize) \
	X(cuExternalMemoryGetMappedBuffer) X(cuExternalMemoryGetMappedMipmappedArray) \
	X(cuFlushGPUDirectRDMAWrites) X(cuFuncGetAttribute) X(cuFuncGetModule) X(cuFuncGetName) \
	X(cuFuncGetParamCount) X(cuFuncGetParamInfo) X(cuFuncIsLoaded) X(cuFuncLoad) \
	X(cuFuncSetAttribute) X(cuFuncSetBlockShape) X(cuFuncSetCacheConfig) \
	X(cuFuncSetSharedMemConfig) X(cuFuncSetSharedSize) X(cuGLGetDevices) \
	X(cuGLGetDevices_v2) X(cuGLInit) X(cuGLMapBufferObject) X(cuGLMapBufferObjectAsync) \
	X(cuGLMapBufferObjectAsync_v2) X(cuGLMapBufferObject_v2) X(cuGLRegisterBufferObject) \
	X(cuGLSetBufferObjectMapFlags) X(cuGLUnmapBufferObject) X(cuGLUnmapBufferObjectAsync) \
	X(cuGLUnregisterBufferObject) X(cuGetErrorName) X(cuGetErrorString) X(cuGetExportTable) \
	X(cuGraphAddDependencies) X(cuGraphAddDependencies_v2) X(cuGraphAddEmptyNode) \
	X(cuGraphAddEventRecordNode) X(cuGraphAddEventWaitNode) \
	X(cuGraphAddExternalSemaphoresSignalNode) X(cuGraphAddExternalSemaphoresWaitNode) \
	X(cuGraphAddHostNode) X(cuGraphAddMemAllocNode) X(cuGraphAddMemFreeNode) \
	X(cuGraphBatchMemOpNodeGetParams) X(cuGraphChildGraphNodeGetGraph) \
	X(cuGraphConditionalHandleCreate) X(cuGraphCreate) X(cuGraphDebugDotPrint) \
	X(cuGraphDestroy) X(cuGraphDestroyNode) X(cuGraphEventRecordNodeGetEvent) \
	X(cuGraphEventRecordNodeSetEvent) X(cuGraphEventWaitNodeGetEvent) \
	X(cuGraphEventWaitNodeSetEvent) X(cuGraphExecDestroy) \
	X(cuGraphExecEventRecordNodeSetEvent) X(cuGraphExecEventWaitNodeSetEvent) \
	X(cuGraphExecExternalSemaphoresSignalNodeSetParams) \
	X(cuGraphExecExternalSemaphoresWaitNodeSetParams) X(cuGraphExecGetFlags) \
	X(cuGraphExecGetId) X(cuGraphExecHostNodeSetParams) \
	X(cuGraphExternalSemaphoresSignalNodeGetParams) \
	X(cuGraphExternalSemaphoresSignalNodeSetParams) \
	X(cuGraphExternalSemaphoresWaitNodeGetParams) \
	X(cuGraphExternalSemaphoresWaitNodeSetParams) X(cuGraphGetEdges) X(cuGraphGetEdges_v2) \
	X(cuGraphGetId) X(cuGraphGetNodes) X(cuGraphGetRootNodes) X(cuGraphHostNodeGetParams) \
	X(cuGraphHostNodeSetParams) X(cuGraphKernelNodeCopyAttributes) \
	X(cuGraphKernelNodeGetAttribute) X(cuGraphKernelNodeGetParams) \
	X(cuGraphKernelNodeGetParams_v2) X(cuGraphMemAllocNodeGetParams) \
	X(cuGraphMemFreeNodeGetParams) X(cuGraphMemcpyNodeGetParams) \
	X(cuGraphMemsetNodeGetParams) X(cuGraphNodeFindInClone) X(cuGraphNodeGetContainingGraph) \
	X(cuGraphNodeGetDependencies) X(cuGraphNodeGetDependencies_v2) \
	X(cuGraphNodeGetDependentNodes) X(cuGraphNodeGetDependentNodes_v2) \
	X(cuGraphNodeGetEnabled) X(cuGraphNodeGetLocalId) X(cuGraphNodeGetParams) \
	X(cuGraphNodeGetToolsId) X(cuGraphNodeGetType) X(cuGraphReleaseUserObject) \
	X(cuGraphRemoveDependencies) X(cuGraphRemoveDependencies_v2) X(cuGraphRetainUserObject) \
	X(cuGraphicsEGLRegisterImage) X(cuGraphicsGLRegisterBuffer) X(cuGraphicsGLRegisterImage) \
	X(cuGraphicsMapResources) X(cuGraphicsMapResources_ptsz) \
	X(cuGraphicsResourceGetMappedEglFrame) X(cuGraphicsResourceGetMappedMipmappedArray) \
	X(cuGraphicsResourceGetMappedPointer) X(cuGraphicsResourceGetMappedPointer_v2) \
	X(cuGraphicsResourceSetMapFlags) X(cuGraphicsResourceSetMapFlags_v2) \
	X(cuGraphicsSubResourceGetMappedArray) X(cuGraphicsUnmapResources) \
	X(cuGraphicsUnmapResources_ptsz) X(cuGraphicsUnregisterResource) \
	X(cuGraphicsVDPAURegisterOutputSurface) X(cuGraphicsVDPAURegisterVideoSurface) \
	X(cuGreenCtxCreate) X(cuGreenCtxDestroy) X(cuGreenCtxGetDevResource) X(cuGreenCtxGetId) \
	X(cuGreenCtxRecordEvent) X(cuGreenCtxStreamCreate) X(cuGreenCtxWaitEvent) \
	X(cuImportExternalMemory) X(cuImportExternalSemaphore) X(cuInit) X(cuIpcGetEventHandle) \
	X(cuIpcOpenEventHandle) X(cuKernelGetAttribute) X(cuKernelGetFunction) \
	X(cuKernelGetLibrary) X(cuKernelGetName) X(cuKernelGetParamCount) \
	X(cuKernelGetParamInfo) X(cuKernelSetAttribute) X(cuKernelSetCacheConfig) \
	X(cuLaunchHostFunc) X(cuLaunchHostFunc_ptsz) X(cuLaunchHostFunc_v2) \
	X(cuLaunchHostFunc_v2_ptsz) X(cuLibraryEnumerateKernels) X(cuLibraryGetGlobal) \
	X(cuLibraryGetKernel) X(cuLibraryGetKernelCount) X(cuLibraryGetManaged) \
	X(cuLibraryGetModule) X(cuLibraryGetUnifiedFunction) X(cuLibraryLoadData) \
	X(cuLibraryLoadFromFile) X(cuLibraryUnload) X(cuLinkAddData) X(cuLinkAddData_v2) \
	X(cuLinkAddFile) X(cuLinkAddFile_v2) X(cuLinkComplete) X(cuLinkCreate) \
	X(cuLinkCreate_v2) X(cuLinkDestroy) X(cuLogicalEndpointAddDevice) \
	X(cuLogicalEndpointCreate) X(cuLogicalEndpointDestroy) X(cuLogicalEndpointExport) \
	X(cuLogicalEndpointGetLimits) X(cuLogicalEndpointIdRelease) \
	X(cuLogicalEndpointIdReserve) X(cuLogicalEndpointImport) X(cuLogicalEndpointQuery) \
	X(cuLogicalEndpointUnbind) X(cuLogsCurrent) X(cuLogsDumpToFile) X(cuLogsDumpToMemory) \
	X(cuLogsRegisterCallback) X(cuLogsUnregisterCallback) X(cuMemAddressReserve) \
	X(cuMemAlloc) X(cuMemAllocHost) X(cuMemAllocHost_v2) X(cuMemAllocManaged) \
	X(cuMemAllocPitch) X(cuMemFree) X(cuMemFreeHost) X(cuMemGetAllocationGranularity) \
	X(cuMemGetDefaultMemPool) X(cuMemGetInfo) X(cuMemGetMemPool) X(cuMemHostAlloc) \
	X(cuMemHostGetDevicePointer) X(cuMemHostGetDevicePointer_v2) X(cuMemHostGetFlags) \
	X(cuMemHostRegister) X(cuMemHostRegister_v2) X(cuMemHostUnregister) \
	X(cuMemPoolExportToShareableHandle) X(cuMemPoolGetAccess) \
	X(cuMemPoolImportFromShareableHandle) X(cuMemPoolImportPointer) X(cuMemSetMemPool) \
	X(cuMipmappedArrayDestroy) X(cuMipmappedArrayGetLevel) \
	X(cuMipmappedArrayGetMemoryRequirements) X(cuMipmappedArrayGetSparseProperties) \
	X(cuModuleEnumerateFunctions) X(cuModuleGetFunction) X(cuModuleGetFunctionCount) \
	X(cuModuleGetGlobal) X(cuModuleGetGlobal_v2) X(cuModuleGetLoadingMode) \
	X(cuModuleGetSurfRef) X(cuModuleGetTexRef) X(cuModuleLoad) X(cuModuleLoadData) \
	X(cuModuleLoadDataEx) X(cuModuleLoadFatBinary) X(cuModuleUnload) X(cuMulticastAddDevice) \
	X(cuMulticastCreate) X(cuMulticastGetGranularity) X(cuMulticastUnbind) \
	X(cuOccupancyAvailableDynamicSMemPerBlock) \
	X(cuOccupancyMaxActiveBlocksPerMultiprocessor) \
	X(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags) X(cuOccupancyMaxActiveClusters) \
	X(cuOccupancyMaxPotentialBlockSize) X(cuOccupancyMaxPotentialBlockSizeWithFlags) \
	X(cuOccupancyMaxPotentialClusterSize) X(cuParamSetSize) X(cuParamSetTexRef) \
	X(cuParamSetf) X(cuParamSeti) X(cuParamSetv) X(cuProfilerInitialize) X(cuProfilerStart) \
	X(cuProfilerStop) X(cuSignalExternalSemaphoresAsync) \
	X(cuSignalExternalSemaphoresAsync_ptsz) X(cuStreamAddCallback) \
	X(cuStreamAddCallback_ptsz) X(cuStreamCopyAttributes) X(cuStreamCopyAttributes_ptsz) \
	X(cuStreamCreate) X(cuStreamCreateWithPriority) \
	X(cuStreamEndCaptureToCig) X(cuStreamEndCaptureToCig_ptsz) X(cuStreamGetAttribute) \
	X(cuStreamGetAttribute_ptsz) X(cuStreamGetCaptureInfo) X(cuStreamGetCaptureInfo_ptsz) \
	X(cuStreamGetCaptureInfo_v2) X(cuStreamGetCaptureInfo_v2_ptsz) \
	X(cuStreamGetCaptureInfo_v3) X(cuStreamGetCaptureInfo_v3_ptsz) X(cuStreamGetCtx) \
	X(cuStreamGetCtx_ptsz) X(cuStreamGetCtx_v2) X(cuStreamGetCtx_v2_ptsz) \
	X(cuStreamGetDevResource) X(cuStreamGetDevResource_ptsz) X(cuStreamGetDevice) \
	X(cuStreamGetDevice_ptsz) X(cuStreamGetFlags) X(cuStreamGetFlags_ptsz) \
	X(cuStreamGetGreenCtx) X(cuStreamGetId) X(cuStreamGetId_ptsz) X(cuStreamGetPriority) \
	X(cuStreamGetPriority_ptsz) X(cuStreamIsCapturing) X(cuStreamIsCapturing_ptsz) \
	X(cuStreamQuery) X(cuStreamQuery_ptsz) X(cuStreamSynchronize) \
	X(cuStreamSynchronize_ptsz) X(cuStreamUpdateCaptureDependencies) \
	X(cuStreamUpdateCaptureDependencies_ptsz) X(cuStreamUpdateCaptureDependencies_v2) \
	X(cuStreamUpdateCaptureDependencies_v2_ptsz) X(cuStreamWaitEvent) \
	X(cuStreamWaitEvent_ptsz) X(cuSurfObjectDestroy) X(cuSurfObjectGetResourceDesc) \
	X(cuSurfRefGetArray) X(cuSurfRefSetArray) X(cuTexObjectDestroy) \
	X(cuTexObjectGetResourceDesc) X(cuTexObjectGetResourceViewDesc) \
	X(cuTexObjectGetTextureDesc) X(cuTexRefCreate) X(cuTexRefDestroy) X(cuTexRefGetAddress) \
	X(cuTexRefGetAddressMode) X(cuTexRefGetAddress_v2) X(cuTexRefGetArray) \
	X(cuTexRefGetBorderColor) X(cuTexRefGetFilterMode) X(cuTexRefGetFlags) \
	X(cuTexRefGetFormat) X(cuTexRefGetMaxAnisotropy) X(cuTexRefGetMipmapFilterMode) \
	X(cuTexRefGetMipmapLevelBias) X(cuTexRefGetMipmapLevelClamp) \
	X(cuTexRefGetMipmappedArray) X(cuTexRefSetAddressMode) X(cuTexRefSetArray) \
	X(cuTexRefSetBorderColor) X(cuTexRefSetFilterMode) X(cuTexRefSetFlags) \
	X(cuTexRefSetFormat) X(cuTexRefSetMaxAnisotropy) X(cuTexRefSetMipmapFilterMode) \
	X(cuTexRefSetMipmapLevelBias) X(cuTexRefSetMipmapLevelClamp) \
	X(cuTexRefSetMipmappedArray) X(cuThreadExchangeStreamCaptureMode) X(cuUserObjectCreate) \
	X(cuUserObjectRelease) X(cuUserObjectRetain) X(cuVDPAUGetDevice) X(cuWGLGetDevice) \
	X(cuWaitExternalSemaphoresAsync) X(cuWaitExternalSemaphoresAsync_ptsz)

/* Not the driver's: X(name, the library that usually has it). */
#define GM_FOREIGN(X) \
	X(nvmlDeviceGetMemoryInfo, "libnvidia-ml.so.1") \
	X(nvmlDeviceGetMemoryInfo_v2, "libnvidia-ml.so.1") \
	X(ncclCommInitAll, "libnccl.so.2") X(ncclCommInitRank, "libnccl.so.2") \
	X(ncclCommInitRankConfig, "libnccl.so.2") X(ncclCommInitRankScalable, "libnccl.so.2") \
	X(ibv_reg_mr, "libibverbs.so.1") X(ibv_reg_mr_iova, "libibverbs.so.1") \
	X(ibv_reg_mr_iova2, "libibverbs.so.1")

/* clang-format on */

#endif
