#include "files.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <filesystem>

namespace allotrace {

namespace fs = std::filesystem;

FileId FileId::of(int file) {
  struct stat status;
  return fstat(file, &status) ? FileId{} : FileId{status.st_dev, status.st_ino};
}

FileId FileId::of(const std::string& path) {
  struct stat status;
  return stat(path.c_str(), &status) ? FileId{} : FileId{status.st_dev, status.st_ino};
}

std::string folder_of(const std::string& path) { return fs::path(path).parent_path(); }

int make_folders(const std::string& folder, mode_t mode) {
  std::error_code error;
  fs::create_directories(folder_of(folder), error);
  return mkdir(folder.c_str(), mode) && errno != EEXIST ? errno : 0;
}

// A delete keeps changing the folder, except while it is inside a subfolder.
bool is_at_rest(const std::string& folder) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (entry->is_directory(error)) return false;
  }
  const auto changed = fs::last_write_time(folder, error);
  return !error && fs::file_time_type::clock::now() - changed > std::chrono::seconds(1);
}

std::string reopenable_path(int file) { return "/proc/self/fd/" + std::to_string(file); }

int create_nameless(const std::string& path) {
  const int flags = O_TMPFILE | O_RDWR | O_CLOEXEC;
  std::string folder = folder_of(path);
  while (!FileId::of(folder) && folder.size() > 1) folder = folder_of(folder);
  const int file = open(folder.c_str(), flags, 0600);
  return file >= 0 ? file : open(P_tmpdir, flags, 0600);
}

bool move_to(int file, const std::string& path) {
  std::error_code error;
  const std::string now = fs::read_symlink(reopenable_path(file), error);
  return !error && FileId::of(now) == FileId::of(file) && !rename(now.c_str(), path.c_str());
}

int copy_sparse(int from, int to) {
  const off_t length = lseek(from, 0, SEEK_END);
  if (length < 0) return errno;
  rlimit limit;
  if (!getrlimit(RLIMIT_FSIZE, &limit) && rlim_t(length) > limit.rlim_cur) return EFBIG;  // trying would raise SIGXFSZ
  for (off_t at = 0; (at = lseek(from, at, SEEK_DATA)) >= 0;) {
    const off_t end = lseek(from, at, SEEK_HOLE);
    if (const int error = end < 0 ? errno : copy_range(from, to, at, end)) return error;
    at = end;
  }
  return errno != ENXIO || ftruncate(to, length) ? errno : 0;
}

int copy_range(int from, int to, off_t start, off_t end) {
  if (lseek(to, start, SEEK_SET) < 0) return errno;
  while (start < end) {
    const ssize_t copied = sendfile(to, from, &start, end - start);
    if (!copied) return EIO;
    if (copied < 0 && errno != EINTR) return errno;
  }
  return 0;
}

int punch_hole(int file, off_t start, off_t length) {
  const int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  while (fallocate(file, mode, start, length)) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

int lock_byte(int file, short type, off_t byte) {
  struct flock lock = {};
  lock.l_type = type;
  lock.l_start = byte;
  lock.l_len = 1;
  return fcntl(file, F_OFD_SETLK, &lock) ? errno : 0;
}

}  // namespace allotrace
