#include "device/piece_stream.h"

#include <numeric>

#include "base/plain_tensors.h"

namespace zeroshard {

void PieceStream::add(const Operands& operands, int64_t numel, const Work& work, int64_t longest) {
  int64_t piece = numel > longest ? longest : INT64_MAX;
  int64_t granule = 1;
  for (const Operand& operand : operands) {
    granule = std::lcm(granule, operand.per);
    if (const LocalVector::Backing* backing = operand.vector.backing()) {
      piece = std::min(piece, backing->piece_elements());
      granule = std::lcm(granule, backing->granule());
    }
  }
  if (piece == INT64_MAX) {
    c10::SmallVector<at::Tensor, 5> tensors;
    for (const Operand& operand : operands) tensors.push_back(operand.vector.tensor());
    return work(tensors, {0, numel});
  }
  const PlainTensors plain;
  piece = round_up(piece, granule);
  for (int64_t first = 0; first < numel; first += piece) {
    begin_step(operands, {first, std::min(numel, first + piece)}, work);
    if (steps_.size() > kAhead) end_step();
  }
}

void PieceStream::begin_step(const Operands& operands, Range range, const Work& work) {
  Step step{operands, range, work};
  for (auto& [vector, direction, entries, per] : step.operands) {
    if (vector.defined())
      vector = vector[{range.begin / per * entries, ceil_div(range.end, per) * entries}];
    const LocalVector::Backing* backing = vector.backing();
    step.pieces.push_back(backing != nullptr ? backing->staging(vector.numel(), vector.dtype())
                                             : vector.tensor());
    if (backing != nullptr && direction != Direction::kWrite)
      step.reads.push_back(vector.start_read(step.pieces.back()));
  }
  steps_.push_back(std::move(step));
}

void PieceStream::end_step() {
  const Step step = std::move(steps_.front());
  steps_.pop_front();
  for (const Transfer& read : step.reads) read.wait();
  step.work(step.pieces, step.range);
  for (size_t i = 0; i < step.pieces.size(); ++i) {
    const Operand& operand = step.operands[i];
    if (operand.vector.backing() != nullptr && operand.direction != Direction::kRead)
      operand.vector.start_write(step.pieces[i]);
  }
}

void PieceStream::finish() {
  if (steps_.empty()) return;
  const PlainTensors plain;
  while (!steps_.empty()) end_step();
}

}  // namespace zeroshard
