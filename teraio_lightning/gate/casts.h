// Reuses the 16-bit copy that autocast makes of a weight, so that the weight itself can stay away.
// A cast is kept until the step's last batch, or for good if its weight is frozen. It is handed out again
// only while nobody else holds it, and neither it nor its weight has changed.
#pragma once

#include "recipes.h"

namespace teraio {

class Casts {
 public:
  // Whether these arguments of `_to_copy` narrow a whole weight, and change nothing else.
  static bool narrows(c10::ArrayRef<c10::IValue> arguments, Entry& weight) {
    const at::Tensor& tensor = arguments[0].toTensor();
    auto given = std::ranges::count_if(arguments, [](const c10::IValue& value) { return !value.isNone(); });
    if (given != 3 || !arguments[1].isInt() || !is_plain(tensor))
      return false;  // the third is `non_blocking`
    auto dtype = arguments[1].toScalarType();
    // A side stream has waited for the weight, but not for its cast.
    return (dtype == at::kHalf || dtype == at::kBFloat16) && tensor.scalar_type() == at::kFloat &&
           int64_t(tensor.nbytes()) == weight.size && is_followed(weight) && link.is_on_main_stream();
  }

  // Undefined if the cast has to be made.
  at::Tensor reuse(c10::ArrayRef<c10::IValue> arguments, Entry& weight) {
    auto found = casts_.find(&weight);
    if (found == casts_.end()) return {};
    Cast cast = std::move(casts_.extract(found).mapped());
    const at::Tensor& tensor = arguments[0].toTensor();
    if (cast.weight_version != weight.version || cast.version != cast.entry->version ||
        cast.tensor.scalar_type() != arguments[1].toScalarType() || cast.source.sizes() != tensor.sizes() ||
        cast.source.strides() != tensor.strides() ||
        cast.source.storage_offset() != tensor.storage_offset() || !is_followed(*cast.entry))
      return {};
    if (is_held(cast.tensor.storage())) registry.sweep(kAll);  // perhaps only by the recipes of dead storages
    // A new tensor, since an alias would be an inference tensor whenever the first cast was one.
    at::Tensor result =
        is_held(cast.tensor.storage()) ? at::Tensor() : tensor_on(cast.tensor.storage(), cast.tensor);
    if (is_worth_keeping(tensor)) casts_.emplace(&weight, std::move(cast));
    return result;
  }

  void keep(const at::Tensor& source, Entry& weight, const at::Tensor& result, Entry& entry) {
    if (!is_worth_keeping(source) || casts_.count(&weight) || !is_followed(entry)) return;
    entry.weight = weight.ref(), entry.cast_of = reinterpret_cast<int64_t>(static_cast<Record*>(&weight));
    casts_[&weight] = {outline_of(source), tensor_on(result.storage(), result),
                       entry.ref(),        entry.version,
                       weight.version,     !source.requires_grad()};
  }

  void forget(Entry& weight) {
    if (auto node = casts_.extract(&weight))
      registry.released.push_back(std::make_shared<Cast>(node.mapped()));
  }

  void clear(bool frozen_too) {
    std::erase_if(casts_, [&](const auto& item) { return frozen_too || !item.second.is_frozen; });
  }

 private:
  struct Cast {
    at::Tensor source, tensor;
    Ref entry;
    int64_t version, weight_version;
    bool is_frozen;
  };

  static bool is_worth_keeping(const at::Tensor& source) {
    return orders->casting == kMoreBatches || !source.requires_grad();
  }

  // Whether every change to the storage shows in its version.
  static bool is_followed(Entry& entry) { return entry.offloadable && !entry.pins && !is_lent(entry); }

  static bool is_held(const c10::Storage& storage) {  // by more than the cache, and its own Python object
    return storage.use_count() > 1u + bool(storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj());
  }

  std::unordered_map<Entry*, Cast> casts_;
};

inline Casts& casts = *new Casts;

}  // namespace teraio
