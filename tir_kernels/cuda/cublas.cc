// Matrix products through cuBLAS, linked into every CUDA library.
//
// cuBLAS is looked up when first used, so building needs neither it nor its headers.
#include <dlfcn.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <map>

namespace {

using tvm::ffi::TensorView;

// From cublas_api.h and library_types.h.
constexpr int kPlain = 0, kTransposed = 1;
constexpr int kFloat32 = 0, kFloat16 = 2, kBfloat16 = 14;
constexpr int kComputeFloat32 = 68, kDefaultAlgorithm = -1, kFullPrecisionReduction = 16;
constexpr size_t kWorkspaceBytes = 32 << 20;

constexpr char kCublas[] = "libcublas.so.13", kRuntime[] = "libcudart.so.13";

class Api {
 public:
  Api(const char* library, const char* name) : name_(name) {
    void* handle = dlopen(library, RTLD_NOW);
    function_ = handle ? dlsym(handle, name) : nullptr;
    if (!function_) TVM_FFI_THROW(RuntimeError) << dlerror();
  }

  template <typename... Args>
  void operator()(Args... args) const {
    if (int status = reinterpret_cast<int (*)(Args...)>(function_)(args...)) {
      TVM_FFI_THROW(RuntimeError) << name_ << " failed with status " << status;
    }
  }

 private:
  const char* name_;
  void* function_;
};

// This thread's handle for the device, set to TVM's current stream.
void* Handle(int device) {
  struct State {
    void* handle = nullptr;
    void* workspace = nullptr;
  };
  static const Api set_stream(kCublas, "cublasSetStream_v2");
  static const Api set_workspace(kCublas, "cublasSetWorkspace_v2");
  thread_local std::map<int, State> states;
  State& state = states[device];
  if (!state.handle) {
    Api(kRuntime, "cudaMalloc")(&state.workspace, kWorkspaceBytes);
    Api(kCublas, "cublasCreate_v2")(&state.handle);
    Api(kCublas, "cublasSetMathMode")(state.handle, kFullPrecisionReduction);
  }
  set_stream(state.handle, TVMFFIEnvGetStream(kDLCUDA, device));
  // Setting the stream drops the workspace, and without one a captured graph would allocate.
  set_workspace(state.handle, state.workspace, kWorkspaceBytes);
  return state.handle;
}

int TypeOf(TensorView tensor) {
  if (tensor.dtype().code == kDLBfloat) return kBfloat16;
  return tensor.dtype().bits == 16 ? kFloat16 : kFloat32;
}

// out = x · weightᵀ, or out += x · weightᵀ. `out` has the type of the inputs or float32.
// The weight's rows may be padded. With fewer than `min_rows`, other kernels have done the work.
void Linear(int64_t min_rows, TensorView x, TensorView weight, int64_t add, TensorView out) {
  if (x.size(0) < min_rows) return;
  static const Api gemm(kCublas, "cublasGemmEx");
  const int rows = x.size(0), depth = x.size(1), width = weight.size(0);
  const float alpha = 1, beta = add ? 1 : 0;
  gemm(Handle(x.device().device_id), kTransposed, kPlain, width, rows, depth, &alpha,
       weight.data_ptr(), TypeOf(weight), static_cast<int>(weight.size(1)), x.data_ptr(), TypeOf(x),
       depth, &beta, out.data_ptr(), TypeOf(out), width, kComputeFloat32, kDefaultAlgorithm);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(cublas_linear, Linear);
