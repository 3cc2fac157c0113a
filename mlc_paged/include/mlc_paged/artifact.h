// Opens an artifact's library and weights, or says why they cannot run here.
// Private: include <mlc_paged.h>.
#pragma once

#include <tvm/ffi/extra/module.h>

#include <optional>

#include "machine.h"
#include "manifest.h"
#include "sha256.h"
#include "weights.h"

#ifndef MLC_PAGED_TVM_VERSION
#error "Compile with the flags that mlc-paged cxxflags prints."
#endif
#define MLC_PAGED_QUOTE(text) #text
#define MLC_PAGED_QUOTE_VALUE(macro) MLC_PAGED_QUOTE(macro)

namespace mlc_paged::detail {

constexpr char kTvmVersion[] = MLC_PAGED_QUOTE_VALUE(MLC_PAGED_TVM_VERSION);

// An artifact whose library is loaded, and whose weights are not yet.
class Artifact {
 public:
  explicit Artifact(const fs::path& path) : folder(path), manifest(path) {
    const Library& library = runnable_library();
    if (is_gpu_arch(library.arch)) device.device_type = kDLCUDA;
    if (opencl::is_arch(library.arch)) device.device_type = kDLOpenCL;
    load_runtime(on_gpu());
    const ffi::Module module = ffi::Module::LoadFromFile(fs::absolute(library.file.path).string());
    if (device.device_type == kDLOpenCL) {  // the library has brought TVM a runtime for it
      const auto open = ffi::Function::GetGlobalRequired("mlc_paged.opencl.open");
      open(opencl::kLoader, opencl::device()->handle);
    }
    // A pool keeps freed tensors for the next call. Without one, they go back to the system.
    constexpr int kNaiveAllocator = 1, kPooledAllocator = 2;
    pooled_ = start_machine(module, kPooledAllocator);
    unpooled_ = start_machine(module, kNaiveAllocator);
    metadata = json::Parse(function("get_metadata")().cast<ffi::String>()).cast<json::Object>();
  }

  // Through CUDA.
  bool on_gpu() const { return device.device_type == kDLCUDA; }

  ffi::Function function(const std::string& name) const {
    const auto found = (*(name == "allocate_kv_cache" ? unpooled_ : pooled_))->GetFunction(name);
    if (!found) fail(folder.string(), " is from another release. ", manifest.recompile());
    return *found;
  }

  // In the order of the metadata.
  ffi::Array<ffi::Tensor> load_weights() const {
    if (manifest.weights.empty()) {
      fail(folder.string(), " has no weights. Add them by building the checkpoint with ",
           "--convert_weights_only and the same flags.");
    }
    for (const File& file : manifest.weights) {
      if (!file.has_its_size()) {
        fail(file.path.string(), " is missing or cut short. ", manifest.remedy());
      }
    }
    const auto specs = field<json::Array>(metadata, "weights");
    const ffi::Array<ffi::Tensor> weights = allocate(specs);
    Tensors by_name;
    for (size_t i = 0; i < specs.size(); ++i) {
      by_name.emplace(field<std::string>(specs[i], "name"), weights[i]);
    }
    const std::set<std::string> loaded = load_files(manifest.weights, by_name, manifest.remedy());
    for (const auto& entry : by_name) {
      if (loaded.count(entry.first)) continue;
      fail("The library of ", folder.string(), " needs the weight ", entry.first, ", which no ",
           "file holds. Build the artifact again from its checkpoint.");
    }
    if (on_gpu()) cuda("cudaDeviceSynchronize");  // a copy from pageable memory can return early
    return weights;
  }

  fs::path folder;
  Manifest manifest;
  DLDevice device{kDLCPU, 0};
  json::Object metadata;

 private:
  ffi::Array<ffi::Tensor> allocate(const json::Array& specs) const {
    std::vector<std::pair<ffi::Shape, DLDataType>> forms;
    int64_t bytes = 0;
    for (const ffi::Any& spec : specs) {
      const auto shape = field<ffi::Shape>(spec, "shape");
      const DLDataType dtype = ffi::StringToDLDataType(field<ffi::String>(spec, "dtype"));
      forms.emplace_back(shape, dtype);
      bytes += ffi::GetDataSize(shape.Product(), dtype);
    }
    require_memory(device, bytes, "The weights", "Use a smaller model or precision.");
    std::optional<Arena> arena;
    if (device.device_type == kDLCPU) arena.emplace(bytes, forms.size());
    ffi::Array<ffi::Tensor> tensors;
    for (const auto& [shape, dtype] : forms) {
      tensors.push_back(arena ? arena->take(shape, dtype) : empty(shape, dtype, device));
    }
    return tensors;
  }

  const Library& runnable_library() const {
    const std::string recompile = manifest.recompile();
    if (!manifest.library) fail(folder.string(), " has no library. ", recompile);
    const Library& library = *manifest.library;
    const std::string reason = mismatch(library.arch, library.shared_memory_bytes);
    if (!reason.empty()) {
      const bool has_none =
          opencl::is_arch(library.arch) ? !opencl::is_present() : reason == kNoGpu;
      fail(folder.string(), " is built for ", library.arch, ", but ", reason, ". ",
           has_none ? "Build the checkpoint with --target cpu." : recompile);
    }
    if (library.tvm_version != kTvmVersion) {
      fail(folder.string(), " is built with TVM ", library.tvm_version,
           ", and this program with TVM ", kTvmVersion, ". ", recompile);
    }
    // In format version 1, its name is its only checksum.
    const File& file = library.file;
    const std::string contents = file.read_verified(recompile);
    if (!file.checksum && file.path.filename() != "library-" + digest(contents) + ".so") {
      fail(file.path.string(), " is missing or damaged. ", recompile);
    }
    return library;
  }

  ffi::Module start_machine(const ffi::Module& library, int allocator) const {
    const auto machine = library->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
    const ffi::Function initialize = machine->GetFunction("vm_initialization").value();
    if (device.device_type != kDLCPU) {
      initialize(int(device.device_type), 0, allocator, int(kDLCPU), 0, allocator);
    } else {
      initialize(int(kDLCPU), 0, allocator);
    }
    return machine;
  }

  std::optional<ffi::Module> pooled_, unpooled_;  // virtual machines
};

}  // namespace mlc_paged::detail
