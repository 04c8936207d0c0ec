// Finds the storages under an operator's arguments, and makes new tensors on storages.
#pragma once

#include <ATen/core/Tensor.h>

#include "wake.h"

namespace teraio {

inline bool is_operand(const c10::IValue& value) {  // and not a Python number in a tensor's clothes
  return value.isTensor() && value.toTensor().defined() && !value.unsafeToTensorImpl()->is_wrapped_number();
}

// Visits the storages under a tensor, a sparse tensor or a list of them.
template <class Visit>
void for_each_storage(const c10::IValue& value, Visit&& visit) {
  if (value.isList())
    for (const auto& item : value.toListRef()) for_each_storage(item, visit);
  if (!is_operand(value)) return;
  const at::Tensor& tensor = value.toTensor();
  if (tensor.has_storage()) return visit(tensor.storage().unsafeGetStorageImpl());
  InRuntime in_runtime;
  std::vector<at::Tensor> parts;
  if (auto kind = tensor.layout(); kind == at::kSparse) {
    parts = {tensor._indices(), tensor._values()};
  } else if (kind == at::kSparseCsr || kind == at::kSparseBsr) {
    parts = {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
  } else if (kind == at::kSparseCsc || kind == at::kSparseBsc) {
    parts = {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
  }
  for (const auto& part : parts) visit(part.storage().unsafeGetStorageImpl());
}

// A copy of the value, in which `replace` has given a tensor for each operand.
template <class Replace>
c10::IValue replace_operands(const c10::IValue& value, Replace&& replace) {
  if (is_operand(value)) return replace(value.toTensor());
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const auto& item : value.toListRef()) list.push_back(replace_operands(item, replace));
  return list;
}

inline bool is_plain(const at::Tensor& tensor) {  // so that `tensor_on` can make its like
  return tensor.layout() == at::kStrided && tensor.has_storage() &&
         !(tensor.is_conj() || tensor.is_neg() || tensor.is_nested() || tensor.is_quantized());
}

// A new tensor that shows the storage as `like` shows its own.
inline at::Tensor tensor_on(c10::Storage storage, const at::Tensor& like) {
  c10::DispatchKeySet keys(like.options().computeDispatchKey());
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return tensor;
}

// Remembers a tensor's shape, strides and type, and keeps none of its memory alive.
inline at::Tensor outline_of(const at::Tensor& tensor) {
  return tensor_on({c10::Storage::use_byte_size_t(), 0, {nullptr, tensor.device()}}, tensor);
}

}  // namespace teraio
