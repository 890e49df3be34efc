#include "comm/environment.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <regex>

#include <boost/algorithm/string/predicate.hpp>
#include <boost/asio/ip/host_name.hpp>

#include "base/fail.h"
#include "base/hash.h"
#include "comm/store.h"

namespace zeroshard {
namespace {

constexpr int kMostRanks = 1 << 20;

std::string required(const char* name) {
  if (auto value = variable(name)) return *value;
  fail("the environment describes a job of several ranks but does not set ", name,
       ". Set it, or start the program with `zeroshard launch` or `torchrun --no-python`.");
}

template <typename Number>
Number number(const char* name, Number least, Number most, std::optional<Number> fallback = {}) {
  if (fallback && !variable(name)) return *fallback;
  const std::string digits = required(name);
  Number value{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || *end != '\0' || !(value >= least && value <= most)) {
    fail(name, " is '", digits, "'. Set it to a number from ", least, " to ", most, ".");
  }
  return value;
}

/// Returns MASTER_PORT if it is set. Otherwise derives a port from the job's identifiers, so that
/// all ranks choose the same one. The derived port is below the kernel's range of ephemeral ports.
uint16_t port_of_job(const std::string& name) {
  return static_cast<uint16_t>(
      number<int>("MASTER_PORT", 1, UINT16_MAX, 20000 + hash_bytes(name) % 10000));
}

uint16_t port_of_job(const char* job, const char* step) {
  return port_of_job(text(variable(job).value_or(""), ".", variable(step).value_or("")));
}

void read_place(Environment& found, const char* size, const char* rank, const char* local_rank) {
  found.size = number(size, 1, kMostRanks);
  found.rank = number(rank, 0, found.size - 1);
  found.local_rank = number<int>(local_rank, 0, found.size - 1, found.rank);
}

bool agent_hosts_store() {
  return boost::iequals(variable("TORCHELASTIC_USE_AGENT_STORE").value_or(""), "true");
}

void read_torchrun(Environment& found) {
  read_place(found, "WORLD_SIZE", "RANK", "LOCAL_RANK");
  if (found.size == 1) return;
  found.master_address = required("MASTER_ADDR");
  found.master_port = number("MASTER_PORT", 1, UINT16_MAX);
  found.launcher_hosts_store = agent_hosts_store();
}

void read_open_mpi(Environment& found) {
  read_place(found, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK");
  const auto address = variable("MASTER_ADDR");
  if (!address &&
      number<int>("OMPI_COMM_WORLD_LOCAL_SIZE", 1, found.size, found.size) < found.size) {
    fail(
        "mpirun has started ranks on several hosts, and does not tell them where rank 0 is. Pass "
        "`-x MASTER_ADDR=HOST`, with the first host of the job.");
  }
  found.master_address = address.value_or(found.master_address);
  found.master_port = port_of_job("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid");
}

/// The variables of a launcher that says nothing about where rank 0 is.
struct OtherLauncher {
  const char* rank;
  const char* size;
  const char* local_rank;
};

// Hydra, and any other launcher that speaks the Process Management Interface.
constexpr OtherLauncher kPmi{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"};

// MVAPICH's mpirun_rsh, Cray's PALS, IBM's jsrun and Flux.
constexpr auto kOtherLaunchers = std::to_array<OtherLauncher>({
    {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"},
    {"PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID"},
    {"JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK"},
    {"FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"},
});

void read_other(Environment& found, const OtherLauncher& launcher) {
  read_place(found, launcher.size, launcher.rank, launcher.local_rank);
  if (found.size == 1) return;
  if (!variable("MASTER_ADDR") || !variable("MASTER_PORT")) {
    fail("a launcher has started ", found.size, " ranks (", launcher.size,
         "), and does not tell them where rank 0 is. Give every rank MASTER_ADDR, with the first "
         "host of the job, and MASTER_PORT.");
  }
  found.master_address = required("MASTER_ADDR");
  found.master_port = number("MASTER_PORT", 1, UINT16_MAX);
}

/// Hydra is the launcher of MPICH and Intel MPI. It gives a job no name, but all ranks of a host
/// have a socket to the same process.
void read_hydra(Environment& found) {
  ucred proxy{};
  socklen_t length = sizeof proxy;
  const bool on_one_host = variable("MPI_LOCALNRANKS") == variable(kPmi.size);
  ::getsockopt(number<int>("PMI_FD", -1, INT32_MAX, -1), SOL_SOCKET, SO_PEERCRED, &proxy, &length);
  if (!on_one_host || (proxy.pid == 0 && !variable("MASTER_PORT"))) return read_other(found, kPmi);
  read_place(found, kPmi.size, kPmi.rank, kPmi.local_rank);
  found.master_address = variable("MASTER_ADDR").value_or(found.master_address);
  found.master_port = port_of_job(text("hydra ", proxy.pid));
}

void read_slurm(Environment& found) {
  read_place(found, variable("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS",
             "SLURM_PROCID", "SLURM_LOCALID");
  const auto address = variable("MASTER_ADDR");
  found.master_address = address ? *address : first_host(required("SLURM_STEP_NODELIST"));
  found.master_port = port_of_job("SLURM_JOB_ID", "SLURM_STEP_ID");
}

std::chrono::milliseconds read_timeout() {
  return std::chrono::milliseconds(
      static_cast<int64_t>(1000 * number<double>("ZEROSHARD_TIMEOUT", 1, 1e6, 600)));
}

void read_rehearsal(Environment& found, const std::string& role) {
  std::smatch match;
  if (std::regex_match(role, match, std::regex(R"((\d{1,7})/(\d{1,7}))"))) {
    found.rank = std::stoi(match[1]);
    found.size = std::stoi(match[2]);
  }
  if (match.empty() || found.rank >= found.size || found.size > kMostRanks) {
    fail("ZEROSHARD_REHEARSE is '", role, "'. Set it to a rank and a larger world size of at most ",
         kMostRanks, ", such as 0/512.");
  }
  found.rehearses = true;
}

}  // namespace

std::string first_host(std::string_view list) {
  std::string host;
  while (!list.empty() && list.front() != ',') {
    const size_t end = list.front() == '[' ? list.find(']') : 0;
    if (end == std::string_view::npos) {
      fail("SLURM_STEP_NODELIST has a [ with no ]. Set MASTER_ADDR to the host of rank 0.");
    }
    host += end == 0 ? list.substr(0, 1) : list.substr(1, list.find_first_of("-,]") - 1);
    list.remove_prefix(end + 1);
  }
  return host;
}

Environment Environment::read() {
  Environment found{.timeout = read_timeout()};
  // Check for the innermost launcher first, because torchrun may run under mpirun, and either may
  // run under Slurm.
  const auto* other = std::ranges::find_if(kOtherLaunchers, [](const OtherLauncher& launcher) {
    return variable(launcher.rank).has_value();
  });
  if (const auto role = variable("ZEROSHARD_REHEARSE")) {
    read_rehearsal(found, *role);
  } else if (variable("WORLD_SIZE") || variable("RANK")) {
    read_torchrun(found);
  } else if (variable("OMPI_COMM_WORLD_RANK")) {
    read_open_mpi(found);
  } else if (variable(kPmi.rank) && variable(kPmi.local_rank)) {
    read_hydra(found);
  } else if (other != kOtherLaunchers.end()) {
    read_other(found, *other);
  } else if (variable("SLURM_STEP_NODELIST")) {
    // Slurm is detected by a job step's variable and not by SLURM_PROCID, which is also set in a
    // batch script that runs the program without srun.
    read_slurm(found);
  } else if (variable(kPmi.rank)) {
    read_other(found, kPmi);
  } else if (variable("PMIX_RANK")) {
    fail(
        "a PMIx launcher has started this process, and does not say how many ranks there are. Set "
        "RANK to $PMIX_RANK, and set WORLD_SIZE, MASTER_ADDR and MASTER_PORT.");
  }
  return found;
}

Environment Environment::read_as(int rank, int size) {
  if (variable("ZEROSHARD_REHEARSE")) return read();
  constexpr std::array kLocalRanks{"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                                   "SLURM_LOCALID"};
  const auto* local = std::ranges::find_if(
      kLocalRanks, [](const char* name) { return variable(name).has_value(); });
  return {.rank = rank,
          .size = size,
          .local_rank = local != kLocalRanks.end() ? number(*local, 0, size - 1) : rank,
          .launcher_hosts_store = agent_hosts_store(),
          .timeout = read_timeout()};
}

std::string Environment::job_name() const {
  if (!agreed_name.empty()) return agreed_name;
  if (size > 1 && !rehearses) {
    // Jobs on different hosts can have the same port on their own loopback interfaces.
    return text(is_loopback(master_address) ? boost::asio::ip::host_name() : master_address, ":",
                master_port);
  }
  std::error_code ignored;
  return text(boost::asio::ip::host_name(), " ",
              std::filesystem::read_symlink("/proc/self/ns/pid", ignored), " ", ::getpid());
}

}  // namespace zeroshard
