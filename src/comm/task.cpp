#include "comm/task.h"

#include "comm/schedule.h"

namespace zeroshard {
namespace {

/// From its highest bit down, an ID has: whether the task is for one parameter and not for a model,
/// 7 bits for the mesh, 30 for the parameter, and 2 that tell the remaining kinds apart.
TaskId id_of(Task::Kind kind, const Mesh& mesh, int64_t parameter) {
  int64_t earlier_meshes = 0;
  for (int degree = 1; degree < mesh.tensor_size(); ++degree)
    earlier_meshes += world_size() % degree == 0 ? 1 : 0;
  const auto bits = static_cast<int64_t>(kind);
  return bits / 4 << 39 | earlier_meshes << 32 | parameter % (1 << 30) << 2 | bits % 4;
}

}  // namespace

Task::Task(Kind kind, const Mesh& mesh, int64_t parameter,
           std::function<void(const TaskContext&)> work, std::function<std::string()> label)
    : work_(std::move(work)), label_(std::move(label)) {
  if (mesh.data_size() == 1) return;
  id_ = id_of(kind, mesh, parameter);
  Schedule::get().add(*this);
}

Task::~Task() {
  if (id_ >= 0) Schedule::get().remove(*this);
}

void Task::request(bool update_follows) {
  if (id_ < 0 || Together::is_open()) return run_alone(update_follows);
  Schedule::get().run(*this, update_follows);
}

void Task::request_between_passes() {
  id_ < 0 ? run_alone() : Schedule::get().run_between_passes(*this);
}

void Task::run_alone(bool update_follows) const {
  const Schedule::Backward* backward = Schedule::Backward::current();
  work_({.in_backward = backward != nullptr,
         .update_follows = backward != nullptr ? backward->update_follows() : update_follows});
}

void Task::finish_serving() const {
  if (id_ >= 0) Schedule::get().leave(*this);
}

}  // namespace zeroshard
