// An OpenCL layer, for tests alone, under which a CPU device passes for a GPU. OpenVINO's GPU
// plugin then runs on a machine that has none.
#define CL_TARGET_OPENCL_VERSION 300
#define _GNU_SOURCE
#include <CL/cl_layer.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct _cl_icd_dispatch ours;
static const struct _cl_icd_dispatch* below;

// Given these, the plugin would choose kernels for Intel's GPUs, which go wrong on a CPU.
static void hide_extensions(char* list) {
  static const char* const prefixes[] = {"cl_intel_device_attribute_query", "cl_intel_subgroup",
                                         "cl_intel_required_subgroup", "cl_khr_subgroup"};
  for (size_t n = 0; n < sizeof prefixes / sizeof *prefixes; n++)
    for (char* at; (at = strstr(list, prefixes[n]));) memset(at, ' ', strcspn(at, " "));
}

static cl_int CL_API_CALL device_info(cl_device_id device, cl_device_info name, size_t size,
                                      void* value, size_t* written) {
  const cl_int status = below->clGetDeviceInfo(device, name, size, value, written);
  if (status != CL_SUCCESS || !value) return status;
  if (name == CL_DEVICE_TYPE) *(cl_device_type*)value = CL_DEVICE_TYPE_GPU;
  if (name == CL_DEVICE_VENDOR_ID) *(cl_uint*)value = 0x10006;  // Intel's would be probed further
  if (name == CL_DEVICE_PARTITION_MAX_SUB_DEVICES) *(cl_uint*)value = 0;
  if (name == CL_DEVICE_EXTENSIONS) hide_extensions(value);
  return status;
}

static cl_int CL_API_CALL device_ids(cl_platform_id platform, cl_device_type type, cl_uint room,
                                     cl_device_id* devices, cl_uint* count) {
  return below->clGetDeviceIDs(platform, type == CL_DEVICE_TYPE_GPU ? CL_DEVICE_TYPE_ALL : type,
                               room, devices, count);
}

// Intel's runtime frees a released program even while its kernels live, and OpenVINO then uses it.
static cl_int CL_API_CALL keep_program(cl_program program) {
  (void)program;
  return CL_SUCCESS;
}

// Adds a line to the file that FUSION_PASS_BUILD_LOG names for each build of our kernel, and for
// each of the kernel with which the plugin copies a tensor that it cannot reshape in place.
static cl_program CL_API_CALL log_program(cl_context context, cl_uint count, const char** parts,
                                          const size_t* lengths, cl_int* status) {
  static const char* const marks[] = {"void attention(", "reshape_ref"};
  const char* path = getenv("FUSION_PASS_BUILD_LOG");
  for (cl_uint n = 0; path && n < count; n++) {
    const size_t length = lengths && lengths[n] ? lengths[n] : strlen(parts[n]);
    for (size_t m = 0; m < sizeof marks / sizeof *marks; m++) {
      FILE* log = memmem(parts[n], length, marks[m], strlen(marks[m])) ? fopen(path, "a") : NULL;
      if (!log) continue;
      fprintf(log, "%s\n", marks[m]);
      fclose(log);
    }
  }
  return below->clCreateProgramWithSource(context, count, parts, lengths, status);
}

CL_API_ENTRY cl_int CL_API_CALL clGetLayerInfo(cl_layer_info name, size_t size, void* value,
                                               size_t* written) {
  (void)size;
  if (name != CL_LAYER_API_VERSION) return CL_INVALID_VALUE;
  if (value) *(cl_layer_api_version*)value = CL_LAYER_API_VERSION_100;
  if (written) *written = sizeof(cl_layer_api_version);
  return CL_SUCCESS;
}

CL_API_ENTRY cl_int CL_API_CALL clInitLayer(cl_uint entries, const struct _cl_icd_dispatch* target,
                                            cl_uint* own_entries,
                                            const struct _cl_icd_dispatch** dispatch) {
  (void)entries;
  below = target;
  ours.clGetDeviceInfo = device_info;
  ours.clGetDeviceIDs = device_ids;
  ours.clReleaseProgram = keep_program;
  ours.clCreateProgramWithSource = log_program;
  *own_entries = sizeof ours / sizeof(void*);
  *dispatch = &ours;
  return CL_SUCCESS;
}
