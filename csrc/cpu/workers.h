// A parallel loop on a thread pool that other calls use too.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "common/portable.h"

namespace jaxknn::cpu {

class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Workers(int threads, Schedule schedule)
      : threads_(larger(threads, 1)), schedule_(std::move(schedule)) {}

  int threads() const { return threads_; }

  // Runs body(0) ... body(count - 1). The caller claims items too and waits only for items that
  // were claimed: waiting for scheduled tasks would deadlock when every pool thread is a caller.
  void run(int64_t count, const std::function<void(int64_t)>& body) const {
    const auto loop = std::make_shared<Loop>(count, body);
    for (int64_t i = 1; i < smaller<int64_t>(threads_, count); ++i) {
      schedule_([loop] { loop->work(); });
    }
    loop->work();
    loop->wait();
  }

 private:
  class Loop {
   public:
    Loop(int64_t count, const std::function<void(int64_t)>& body) : count_(count), body_(body) {}

    void work() {
      int64_t finished = 0;
      std::exception_ptr error;
      for (int64_t item; (item = next_++) < count_; ++finished) {
        try {
          body_(item);
        } catch (...) {
          error = std::current_exception();
        }
      }
      const std::lock_guard lock(mutex_);
      if (error) error_ = error;
      finished_ += finished;
      if (finished_ == count_) done_.notify_all();
    }

    void wait() {
      std::unique_lock lock(mutex_);
      done_.wait(lock, [&] { return finished_ == count_; });
      if (error_) std::rethrow_exception(error_);
    }

   private:
    const int64_t count_;
    const std::function<void(int64_t)>& body_;  // a task that starts late claims nothing
    std::atomic<int64_t> next_{0};
    std::mutex mutex_;
    std::condition_variable done_;
    int64_t finished_ = 0;
    std::exception_ptr error_;
  };

  int threads_;
  Schedule schedule_;
};

}  // namespace jaxknn::cpu
