#pragma once

#include <cstdint>

namespace zeroshard::test {

enum class Fault : uint8_t { kKill, kDiskFull };

/// Injects `fault` into the `call`-th file system call that this process makes from now on. Writes,
/// syncs, renames, links, creations and removals count. After kDiskFull the disk stays full. A
/// `call` of zero turns the fault off.
void arm_fault(Fault fault, int64_t call);

/// What a cluster's file system may be unable to do.
enum class Lack : uint8_t { kNothing, kFolderRenames, kFolderSyncs, kLinks, kRenames };
/// From now on, those calls fail as they do on such a file system.
void pretend_file_system_lacks(Lack lack);

/// Makes every later read of a file fail, or stops doing that.
void break_reads(bool broken);

/// Makes `fallocate` fail as it does on a file system that lacks it.
void remove_fallocate();

/// Makes every later read of another process's memory fail, as it does under Yama.
void forbid_reading_processes();
/// The bytes that this process has read from the memory of other processes.
int64_t bytes_read_from_processes();

}  // namespace zeroshard::test
