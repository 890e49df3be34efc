#include "parallel/all_to_all.h"

#include <numeric>

#include <torch/csrc/autograd/custom_function.h>

#include "base/fail.h"
#include "base/plain_tensors.h"

namespace zeroshard {
namespace {

struct RowExchange : torch::CustomClassHolder {
  RowExchange(std::vector<int64_t> sent, std::vector<int64_t> received, Group& ranks,
              std::string label)
      : sent(std::move(sent)),
        received(std::move(received)),
        ranks(ranks),
        label(std::move(label)) {}

  std::vector<int64_t> sent;
  std::vector<int64_t> received;
  Group& ranks;
  std::string label;
};

struct AllToAll : torch::autograd::Function<AllToAll> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& rows,
                            const c10::intrusive_ptr<RowExchange>& exchange) {
    context->saved_data["exchange"] = c10::IValue::make_capsule(exchange);
    const at::Tensor input = rows.contiguous();
    const InStep in_step(exchange->ranks, exchange->label);
    const PlainTensors plain;
    const auto in_elements = [width = rows.size(1)](std::vector<int64_t> counts) {
      for (int64_t& count : counts) count *= width;
      return counts;
    };
    const int64_t count = std::reduce(exchange->received.begin(), exchange->received.end());
    at::Tensor output = at::empty({count, rows.size(1)}, rows.options());
    exchange->ranks
        .all_to_all(output.view(-1), input.view(-1), in_elements(exchange->received),
                    in_elements(exchange->sent), exchange->label)
        .wait();
    return output;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto& forward = dynamic_cast<RowExchange&>(*context->saved_data["exchange"].toCapsule());
    return {all_to_all(gradients[0], forward.received, forward.sent, forward.ranks,
                       forward.label + ", in backward"),
            at::Tensor()};
  }
};

struct SumRanks : torch::autograd::Function<SumRanks> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& term,
                            const c10::intrusive_ptr<RowExchange>& exchange) {
    context->saved_data["exchange"] = c10::IValue::make_capsule(exchange);
    at::Tensor sum = term.clone(at::MemoryFormat::Contiguous);
    const InStep in_step(exchange->ranks, exchange->label);
    const PlainTensors plain;
    exchange->ranks.all_reduce(sum.view(-1), exchange->label).wait();
    return sum;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto& forward = dynamic_cast<RowExchange&>(*context->saved_data["exchange"].toCapsule());
    return {sum_ranks(gradients[0], forward.ranks, forward.label + ", in backward"), at::Tensor()};
  }
};

struct StackRanks : torch::autograd::Function<StackRanks> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& own,
                            const c10::intrusive_ptr<RowExchange>& exchange) {
    context->saved_data["exchange"] = c10::IValue::make_capsule(exchange);
    const at::Tensor input = own.contiguous();
    const InStep in_step(exchange->ranks, exchange->label);
    const PlainTensors plain;
    std::vector<int64_t> shape = own.sizes().vec();
    shape.insert(shape.begin(), exchange->ranks.size());
    at::Tensor all = at::empty(shape, own.options());
    exchange->ranks.all_gather(all.view(-1), input.view(-1), exchange->label).wait();
    return all;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto& forward = dynamic_cast<RowExchange&>(*context->saved_data["exchange"].toCapsule());
    const at::Tensor all = gradients[0].contiguous();
    const std::string label = forward.label + ", in backward";
    const InStep in_step(forward.ranks, label);
    const PlainTensors plain;
    const at::Tensor own = at::empty(all.sizes().slice(1), all.options());
    forward.ranks.reduce_scatter(own.view(-1), all.view(-1), label).wait();
    return {own, at::Tensor()};
  }
};

}  // namespace

InStep::InStep(const Group& ranks, const std::string& label) {
  if (ranks.size() > 1 && !Schedule::get().offer_in_pass(label, /*waits=*/true)) {
    ranks.fail_job(text("rank ", rank(), " is at \"", label,
                        "\", but another rank has not come there. If all ranks have run a layer of "
                        "experts or divided a sequence, all or none must run backward through it, "
                        "in one order. To leave out one rank's batch, multiply its loss by 0."));
  }
  together_.emplace();
}

at::Tensor all_to_all(const at::Tensor& rows, const std::vector<int64_t>& sent,
                      const std::vector<int64_t>& received, Group& ranks,
                      const std::string& label) {
  if (ranks.size() == 1) return rows;
  return AllToAll::apply(rows, c10::make_intrusive<RowExchange>(sent, received, ranks, label));
}

at::Tensor sum_ranks(const at::Tensor& term, Group& ranks, const std::string& label) {
  const std::vector<int64_t> one_each(ranks.size(), 1);
  return SumRanks::apply(term, c10::make_intrusive<RowExchange>(one_each, one_each, ranks, label));
}

at::Tensor stack_ranks(const at::Tensor& own, Group& ranks, const std::string& label) {
  const std::vector<int64_t> one_each(ranks.size(), 1);
  return StackRanks::apply(own, c10::make_intrusive<RowExchange>(one_each, one_each, ranks, label));
}

}  // namespace zeroshard
