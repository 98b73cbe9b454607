// Sparse files, and files that have lost their name or their folder.
// Functions that can fail return an errno, or 0.
#pragma once

#include <sys/stat.h>

#include <string>

namespace allotrace {

struct FileId {
  dev_t device = 0;
  ino_t inode = 0;

  // Both are empty if there is no such file.
  static FileId of(int file);
  static FileId of(const std::string& path);

  explicit operator bool() const { return inode != 0; }
  bool operator==(const FileId& other) const { return device == other.device && inode == other.inode; }
};

// Paths here are absolute.
std::string folder_of(const std::string& path);
// Makes the folder, and those above it that are missing.
int make_folders(const std::string& folder, mode_t mode = 0777);
// False if a recursive delete may be at work in it, which a new file would cause to fail.
bool is_at_rest(const std::string& folder);

// A path by which this process can open the file again, whatever has become of its name.
std::string reopenable_path(int file);
// A new file with no name, if possible on the disk where `path` would be. -1 on failure.
int create_nameless(const std::string& path);
// Moves the file to `path` from wherever it is now. False if it has no name, or is on another disk.
bool move_to(int file, const std::string& path);
// Copies all of `from` into the empty file `to`, and leaves its holes as holes.
int copy_sparse(int from, int to);
int copy_range(int from, int to, off_t start, off_t end);

int punch_hole(int file, off_t start, off_t length);
// Sets a lock of the open file, not of the process, and does not wait.
int lock_byte(int file, short type, off_t byte);

}  // namespace allotrace
