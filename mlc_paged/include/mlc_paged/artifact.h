// Opens an artifact's library and weights, or says why they cannot run here.
// Private: include <mlc_paged.h>.
#pragma once

#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/json.h>
#include <tvm/ffi/extra/module.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <map>
#include <optional>

#include "machine.h"
#include "sha256.h"

#ifndef MLC_PAGED_TVM_VERSION
#error "Compile with the flags that mlc-paged cxxflags prints."
#endif
#define MLC_PAGED_QUOTE(text) #text
#define MLC_PAGED_QUOTE_VALUE(macro) MLC_PAGED_QUOTE(macro)

namespace mlc_paged::detail {

namespace fs = std::filesystem;
namespace json = ffi::json;

constexpr int kFormatVersion = 1;
constexpr char kTvmVersion[] = MLC_PAGED_QUOTE_VALUE(MLC_PAGED_TVM_VERSION);
constexpr char kBuildAgain[] = "Copy or build the artifact again.";

inline ffi::Any field(const ffi::Any& object, const ffi::String& key) {
  const auto value = object.cast<json::Object>().Get(key);
  if (!value) TVM_FFI_THROW(KeyError) << "it has no " << key;
  return *value;
}

template <typename T>
T field(const ffi::Any& object, const ffi::String& key) {
  return field(object, key).cast<T>();
}

// Blames `path` if `read` meets JSON that is malformed, or has fields missing or of a wrong type.
template <typename Read>
auto reading(const fs::path& path, Read read) {
  try {
    return read();
  } catch (const ffi::Error& error) {
    fail(path.string(), " is damaged (", error.message(), "). ", kBuildAgain);
  }
}

inline std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("Cannot read ", path.string(), ": ", std::strerror(errno), ". ", kBuildAgain);
  std::ostringstream contents;
  contents << file.rdbuf();
  return contents.str();
}

inline std::string without_bom(std::string text) {
  if (text.rfind("\xEF\xBB\xBF", 0) == 0) text.erase(0, 3);
  return text;
}

inline ffi::Any read_json(const fs::path& path) {
  return json::Parse(without_bom(read_file(path)));
}

// An artifact whose library is loaded, and whose weights are not yet.
class Artifact {
 public:
  using Files = std::map<fs::path, uint64_t>;  // with their sizes

  explicit Artifact(const fs::path& path) : folder(path) {
    const fs::path manifest_path = folder / "manifest.json";
    if (std::error_code ignored; !fs::is_regular_file(manifest_path, ignored)) {
      fail(folder.string(), " is not a finished artifact: it has no manifest.json. Build it with ",
           "mlc-paged build.");
    }
    const fs::path library = reading(manifest_path, [&] {
      const ffi::Any manifest = read_json(manifest_path),
                     version = field(manifest, "format_version");
      if (version.as<int64_t>() != kFormatVersion) {
        fail(manifest_path.string(), " has format version ", json::Stringify(version),
             ", and this program reads ", kFormatVersion,
             ". Upgrade mlc-paged, and compile this program again.");
      }
      for (int id : field<ffi::Array<int>>(manifest, "eos_token_ids")) eos_token_ids.push_back(id);
      weight_files = files_of(field(manifest, "weights"));
      tokenizer_files = files_of(field(manifest, "tokenizer"));
      return runnable_library(field(manifest, "library"));
    });
    load_runtime(on_gpu());
    const ffi::Module module = ffi::Module::LoadFromFile(fs::absolute(library).string());
    // A pool keeps freed tensors for the next call. Without one, they go back to the system.
    constexpr int kNaiveAllocator = 1, kPooledAllocator = 2;
    pooled_ = start_machine(module, kPooledAllocator);
    unpooled_ = start_machine(module, kNaiveAllocator);
    metadata = json::Parse(function("get_metadata")().cast<ffi::String>()).cast<json::Object>();
  }

  bool on_gpu() const { return device.device_type == kDLCUDA; }

  ffi::Function function(const std::string& name) const {
    const auto found = (*(name == "allocate_kv_cache" ? unpooled_ : pooled_))->GetFunction(name);
    if (!found) fail(folder.string(), " is from another release. ", recompile());
    return *found;
  }

  std::string recompile() const {
    return "Recompile it: mlc-paged build --model " + folder.string();
  }

  // In the order of the metadata.
  ffi::Array<ffi::Tensor> load_weights() const {
    if (weight_files.empty()) {
      fail(folder.string(), " has no weights. Add them by building the checkpoint with ",
           "--convert_weights_only and the same flags.");
    }
    std::map<std::string, Stored> stored;
    double bytes = 0;
    for (const auto& [path, size] : weight_files) {
      if (std::error_code ignored; fs::file_size(path, ignored) != size) {
        fail(path.string(), " is missing or cut short. ", kBuildAgain);
      }
      stored.merge(list_tensors(path, size));
      bytes += size;
    }
    require_memory(device, bytes, "The weights", "Use a smaller model or precision.");
    ffi::Array<ffi::Tensor> weights;
    std::vector<char> staging;
    std::optional<Arena> arena;
    if (!on_gpu()) arena.emplace(bytes, stored.size());
    for (const ffi::Any& spec : field<json::Array>(metadata, "weights")) {
      const auto name = field<std::string>(spec, "name");
      const auto shape = field<ffi::Shape>(spec, "shape");
      const DLDataType dtype = ffi::StringToDLDataType(field<ffi::String>(spec, "dtype"));
      const Stored& found = stored[name];
      if (found.dtype != safetensors_name(dtype) ||
          !std::equal(shape.begin(), shape.end(), found.shape.begin(), found.shape.end()) ||
          found.size != ffi::GetDataSize(shape.Product(), dtype)) {
        fail("The weight ", name, " in ", folder.string(), " does not fit the library. Build the ",
             "artifact again.");
      }
      const ffi::Tensor tensor = arena ? arena->take(shape, dtype) : empty(shape, dtype, device);
      if (on_gpu() && staging.size() < found.size) staging.resize(found.size);
      void* host = on_gpu() ? staging.data() : tensor.data_ptr();
      std::ifstream file(found.path, std::ios::binary);
      if (!file.seekg(found.start).read(static_cast<char*>(host), found.size)) {
        fail("Cannot read ", found.path.string(), ". ", kBuildAgain);
      }
      if (on_gpu()) runtime("TVMTensorCopyFromBytes", tensor, host, found.size);
      weights.push_back(tensor);
    }
    return weights;
  }

  fs::path folder;
  DLDevice device{kDLCPU, 0};
  json::Object metadata;
  std::vector<int32_t> eos_token_ids;
  Files weight_files, tokenizer_files;

 private:
  struct Stored {
    fs::path path;
    std::string dtype;
    std::vector<int64_t> shape;
    uint64_t start = 0, size = 0;
  };

  Files files_of(const ffi::Any& part) const {
    Files files;
    if (part == nullptr) return files;
    for (const auto& [name, size] : field<ffi::Map<ffi::String, int64_t>>(part, "files")) {
      files[folder / std::string(name)] = size;
    }
    return files;
  }

  // Also sets the device.
  fs::path runnable_library(const ffi::Any& library) {
    const Files files = files_of(library);
    if (files.empty()) fail(folder.string(), " has no library. ", recompile());
    const auto arch = field<std::string>(library, "arch");
    if (const std::string reason = mismatch(arch); !reason.empty()) {
      fail(folder.string(), " is built for ", arch, ", but ", reason, ". ",
           reason == kNoGpu ? "Build the checkpoint with --target cpu." : recompile());
    }
    if (const auto version = field<std::string>(library, "tvm_version"); version != kTvmVersion) {
      fail(folder.string(), " is built with TVM ", version, ", and this program with TVM ",
           kTvmVersion, ". ", recompile());
    }
    const fs::path path = files.begin()->first;
    if (std::error_code ignored; !fs::is_regular_file(path, ignored) ||
                                 path.filename() != "library-" + digest(read_file(path)) + ".so") {
      fail(path.string(), " is missing or damaged. ", recompile());
    }
    if (is_gpu_arch(arch)) device.device_type = kDLCUDA;
    return path;
  }

  ffi::Module start_machine(const ffi::Module& library, int allocator) const {
    const auto machine = library->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
    const ffi::Function initialize = machine->GetFunction("vm_initialization").value();
    if (on_gpu()) {
      initialize(int(kDLCUDA), 0, allocator, int(kDLCPU), 0, allocator);
    } else {
      initialize(int(kDLCPU), 0, allocator);
    }
    return machine;
  }

  static std::string safetensors_name(DLDataType dtype) {
    const std::map<int, std::string> kinds = {
        {kDLInt, "I"}, {kDLUInt, "U"}, {kDLFloat, "F"}, {kDLBfloat, "BF"}};
    if (kinds.count(dtype.code)) return kinds.at(dtype.code) + std::to_string(dtype.bits);
    return dtype.code == kDLFloat8_e5m2 ? "F8_E5M2" : "F8_E4M3";
  }

  // A safetensors file is the length of a JSON header, the header, and the tensors end to end.
  static std::map<std::string, Stored> list_tensors(const fs::path& path, uint64_t size) {
    std::ifstream file(path, std::ios::binary);
    if (!file) fail("Cannot read ", path.string(), ": ", std::strerror(errno), ". ", kBuildAgain);
    return reading(path, [&] {
      uint64_t length = 0;
      if (!file.read(reinterpret_cast<char*>(&length), 8) || length > size - 8) {
        TVM_FFI_THROW(ValueError) << "its header is longer than the file";
      }
      std::string header(length, '\0');
      file.read(header.data(), length);
      std::map<std::string, Stored> tensors;
      std::map<uint64_t, uint64_t> ends;  // by start
      for (const auto& [key, entry] : json::Parse(header).cast<json::Object>()) {
        const auto name = key.cast<std::string>();
        if (name == "__metadata__") continue;
        const auto shape = field<ffi::Shape>(entry, "shape");
        const auto offsets = field<ffi::Array<int64_t>>(entry, "data_offsets");
        const uint64_t start = 8 + length + offsets[0], end = 8 + length + offsets[1];
        tensors[name] = {path,
                         field<std::string>(entry, "dtype"),
                         {shape.begin(), shape.end()},
                         start,
                         end - start};
        ends[start] = end;
      }
      uint64_t covered = 8 + length;
      for (const auto& [start, end] : ends) covered = start == covered ? end : 0;
      if (covered != size) TVM_FFI_THROW(ValueError) << "its tensors do not fill the file";
      return tensors;
    });
  }

  std::optional<ffi::Module> pooled_, unpooled_;  // virtual machines
};

}  // namespace mlc_paged::detail
