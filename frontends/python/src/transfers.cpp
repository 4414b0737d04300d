#include "transfers.hpp"

#include <fmt/core.h>
#include <nanobind/stl/string.h>

#include <cstring>

#include "regions.hpp"
#include "reports.hpp"

namespace sennit::python {
namespace {

using namespace nb::literals;

struct PyTransfer {
  Owner owner;
  std::shared_ptr<View> view;
  bool writes;
  std::shared_ptr<sennit_transfer> transfer;
};

class NoticeArgument {
 public:
  NoticeArgument(nb::handle bytes, nb::handle tag) : notice_{nullptr, 0, unsigned_of(tag, "notify_tag")} {
    if (bytes.is_none() && notice_.tag != 0)
      reject("notify_tag needs a notification. Give notify, if only b''.");
    if (bytes.is_none()) return;
    view_ = small_bytes_of(bytes, "notify");
    notice_.bytes = view_->bytes.data();
    notice_.size = view_->bytes.size();
  }
  [[nodiscard]] const sennit_notice* get() const { return view_ ? &notice_ : nullptr; }

 private:
  std::shared_ptr<View> view_;
  sennit_notice notice_;
};

/// The arguments that say which bytes move.
struct Selection {
  nb::handle local_offsets, remote_offsets, sizes, local_pages, remote_pages, page_size;
  bool partial;

  [[nodiscard]] bool has_offsets() const {
    const auto is_zero = [](nb::handle offsets) {
      return PyLong_Check(offsets.ptr()) && offsets.equal(nb::int_(0));
    };
    return !sizes.is_none() || !is_zero(local_offsets) || !is_zero(remote_offsets);
  }
  [[nodiscard]] bool has_pages() const {
    return !local_pages.is_none() || !remote_pages.is_none() || !page_size.is_none();
  }
};

/// One read or write as sennit.h takes it.
class Lists {
 public:
  Lists(const PyRemote& remote, bool writes, nb::handle local, const Selection& selection) {
    const nb::object tensors = tensors_of(local);
    if (tensors.is_valid() && !remote.tensors.is_valid())
      reject(
          "the peer registered one buffer, and this is a dict or list. Pass one buffer, or register a dict "
          "or list there too.");
    if (!tensors.is_valid()) view = writes ? source_of(local) : sink_of(local);
    if (!tensors.is_valid() && remote.tensors.is_valid())
      reject(
          "the peer registered a dict or list, and this is one buffer. For one of its tensors, pass {name: "
          "tensor} and partial=True.");
    if (selection.has_pages()) take_pages(selection);
    if (tensors.is_valid()) {
      add_tensors(remote, writes, tensors, selection);
    } else if (page_size_ != 0) {
      lists_.push_back(pages_of(view->bytes, remote.remotes.front(), 0));
    } else {
      add_blocks(remote.remotes.front(), selection);
    }
  }

  [[nodiscard]] const sennit_blocks* data() const { return lists_.data(); }
  [[nodiscard]] std::size_t size() const { return lists_.size(); }

  std::shared_ptr<View> view;

 private:
  /// As sennit/_models.py packs them.
  struct Row {
    std::uint64_t address, size, region, offset;
  };

  void take_pages(const Selection& selection) {
    if (selection.local_pages.is_none() || selection.remote_pages.is_none() || selection.page_size.is_none())
      reject("pages need all of local_pages, remote_pages and page_size");
    if (selection.has_offsets()) reject("give either pages, or offsets and sizes");
    page_size_ = unsigned_of(selection.page_size, "page_size");
    if (page_size_ == 0) reject("page_size counts bytes, and cannot be 0");
    local_pages_ = locals_.emplace(selection.local_pages, "local_pages").all();
    remote_pages_ = remotes_.emplace(selection.remote_pages, "remote_pages").all();
    if (local_pages_.size() != remote_pages_.size()) {
      reject(fmt::format("there are {} local pages and {} remote pages. Give as many of each.",
                         local_pages_.size(), remote_pages_.size()));
    }
  }

  [[nodiscard]] sennit_blocks pages_of(Buffer local, const Remote& remote, std::uint64_t offset) const {
    return {sizeof(sennit_blocks),
            local.data(),
            local.size(),
            remote.get(),
            local_pages_.size(),
            {local_pages_.data(), 0, page_size_},
            {remote_pages_.data(), offset, page_size_},
            {nullptr, page_size_, 0}};
  }

  void add_blocks(const Remote& remote, const Selection& selection) {
    Blocks blocks{locals_.emplace(selection.local_offsets, "local_offsets").numbers(),
                  remotes_.emplace(selection.remote_offsets, "remote_offsets").numbers()};
    if (!selection.sizes.is_none()) blocks.sizes = sizes_.emplace(selection.sizes, "sizes").numbers();
    try {
      lists_.push_back(detail::blocks_of(remote.get(), view->bytes, blocks));
    } catch (const Error& error) {
      raise(error);
    }
  }

  void add_tensors(const PyRemote& remote, bool writes, nb::handle tensors, const Selection& selection) {
    if (selection.has_offsets())
      reject("offsets and sizes are for one buffer. The tensors of a dict or list move whole, or by pages.");
    const auto last = [](std::span<const std::uint64_t> pages) -> nb::object {
      return pages.empty() ? nb::none() : nb::cast(std::ranges::max(pages));
    };
    const auto rows = nb::cast<nb::bytes>(remote.tensors.attr("rows")(
        tensors, writes, selection.partial, page_size_, last(local_pages_), last(remote_pages_)));
    view = view_of_tensors(tensors);
    lists_.reserve(rows.size() / sizeof(Row));
    for (std::size_t at = 0; at < rows.size(); at += sizeof(Row)) {
      Row row{};
      std::memcpy(&row, rows.c_str() + at, sizeof row);
      const Buffer local(reinterpret_cast<void*>(row.address),
                         row.size);  // NOLINT(performance-no-int-to-ptr)
      const Remote& region = remote.remotes.at(row.region);
      lists_.push_back(page_size_ != 0
                           ? pages_of(local, region, row.offset)
                           : detail::blocks_of(region.get(), local, {.remote_offsets = row.offset}));
    }
    // With nothing to move, the notification still needs its peer.
    if (lists_.empty()) lists_.push_back(detail::blocks_of(remote.remotes.front().get(), {}, {}));
  }

  std::optional<Integers> locals_, remotes_, sizes_;
  std::span<const std::uint64_t> local_pages_, remote_pages_;
  std::uint64_t page_size_ = 0;
  std::vector<sennit_blocks> lists_;
};

template <sennit_direction direction>
PyRequest move(const PyRemote& self, nb::handle local, nb::handle local_offsets, nb::handle remote_offsets,
               nb::handle sizes, nb::handle local_pages, nb::handle remote_pages, nb::handle page_size,
               bool partial, nb::handle notify, nb::handle notify_tag) {
  const Lists lists(self, direction == SENNIT_WRITE, local,
                    {local_offsets, remote_offsets, sizes, local_pages, remote_pages, page_size, partial});
  const NoticeArgument notice(notify, notify_tag);
  return launch(self.peer.owner, PyRequest::Role::acts, lists.view, [&](sennit_request* request) {
    return without_gil(
        [&] { return sennit_move(direction, lists.data(), lists.size(), notice.get(), request); });
  });
}

template <sennit_direction direction>
PyTransfer prepare(const PyRemote& self, nb::handle local, nb::handle local_offsets,
                   nb::handle remote_offsets, nb::handle sizes, nb::handle local_pages,
                   nb::handle remote_pages, nb::handle page_size, bool partial) {
  const Lists lists(self, direction == SENNIT_WRITE, local,
                    {local_offsets, remote_offsets, sizes, local_pages, remote_pages, page_size, partial});
  sennit_transfer* made = nullptr;
  check(without_gil([&] { return sennit_prepare(direction, lists.data(), lists.size(), &made); }));
  return {self.peer.owner, lists.view, direction == SENNIT_WRITE, {made, sennit_transfer_free}};
}

PyRequest atomic(const PyRemote& self, sennit_operator operation, nb::handle offset, std::uint64_t operand,
                 std::uint64_t expected = 0) {
  if (self.tensors.is_valid()) reject("an atomic needs a region of one buffer, and this is a dict or list");
  const std::uint64_t at = word_of(offset, "offset");
  return launch(self.peer.owner, PyRequest::Role::acts, nullptr, [&](sennit_request* request) {
    return sennit_atomic(self.remotes.front().get(), operation, at, operand, expected, request);
  });
}

std::size_t size_of(const PyRemote& self) {
  std::size_t size = 0;
  for (const Remote& remote : self.remotes) size += remote.size();
  return size;
}

bool is_mapped(const PyRemote& self) { return std::ranges::all_of(self.remotes, &Remote::mapped); }

void define_transfer(nb::module_& module) {
  nb::class_<PyTransfer>(module, "Transfer", "A checked read or write that can be posted many times.")
      .def(
          "post",
          [](const PyTransfer& self, nb::handle notify, nb::handle notify_tag) {
            const NoticeArgument notice(notify, notify_tag);
            return launch(self.owner, PyRequest::Role::acts, self.view, [&](sennit_request* request) {
              return without_gil(
                  [&] { return sennit_transfer_post(self.transfer.get(), notice.get(), request); });
            });
          },
          nb::kw_only(), "notify"_a = nb::none(), "notify_tag"_a = 0)
      .def_prop_ro("size", [](const PyTransfer& self) { return sennit_transfer_size(self.transfer.get()); })
      .def_prop_ro("blocks",
                   [](const PyTransfer& self) { return sennit_transfer_blocks(self.transfer.get()); })
      .def("__repr__", [](const PyTransfer& self) {
        return fmt::format("<sennit.Transfer: {} of {} in {}>", self.writes ? "write" : "read",
                           size_text(sennit_transfer_size(self.transfer.get())),
                           count_text(sennit_transfer_blocks(self.transfer.get()), "block"));
      });
}

}  // namespace

PyRemote attach(const PyPeer& peer, nb::handle handle, std::optional<double> seconds) {
  const std::shared_ptr<View> view = small_bytes_of(handle, "attach");
  const Timeout timeout = timeout_of(seconds);
  const nb::object tensors =
      call("sennit._models", "read_handle", nb::bytes(view->bytes.data(), view->bytes.size()));
  const auto attach_one = [&](ConstBuffer bytes, Timeout patience) {
    Result<Remote> remote = without_gil([&] { return peer.peer.attach(bytes, patience); });
    // A signal's handler ends the wait, but not the attach.
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
    return unwrap(std::move(remote));
  };
  if (tensors.is_none()) return {peer, {attach_one(view->bytes, timeout)}, {}};
  const auto attach_all = [&](os::Time deadline) {
    std::vector<Remote> remotes;
    for (const nb::handle part : tensors.attr("handles")) {
      const auto bytes = nb::cast<nb::bytes>(part);
      const Timeout left = std::max<Timeout>(deadline - os::now(), Timeout(0));
      remotes.push_back(attach_one({bytes.data(), bytes.size()}, left));
    }
    return remotes;
  };
  // Registered memory is never mapped, so only a NIC's keys are waited for. All are asked for first.
  attach_all(os::now());
  return {peer, attach_all(os::now() + std::min<Timeout>(timeout, std::chrono::seconds(1))), tensors};
}

void define_remote(nb::module_& module) {
  define_transfer(module);
  nb::class_<PyRemote> remote(module, "Remote", "A peer's region.");
  const auto define = [&](const char* name, auto function, auto... more) {
    remote.def(name, function, "local"_a, nb::kw_only(), "local_offsets"_a = 0, "remote_offsets"_a = 0,
               "sizes"_a = nb::none(), "local_pages"_a = nb::none(), "remote_pages"_a = nb::none(),
               "page_size"_a = nb::none(), "partial"_a = false, more...);
  };
  define("read", move<SENNIT_READ>, "notify"_a = nb::none(), "notify_tag"_a = 0);
  define("write", move<SENNIT_WRITE>, "notify"_a = nb::none(), "notify_tag"_a = 0);
  define("prepare_read", prepare<SENNIT_READ>);
  define("prepare_write", prepare<SENNIT_WRITE>);
  remote
      .def(
          "fetch_add",
          [](const PyRemote& self, nb::handle offset, nb::handle amount) {
            return atomic(self, SENNIT_FETCH_ADD, offset, word_of(amount, "amount"));
          },
          "offset"_a, "amount"_a)
      .def(
          "exchange",
          [](const PyRemote& self, nb::handle offset, nb::handle value) {
            return atomic(self, SENNIT_EXCHANGE, offset, word_of(value, "value"));
          },
          "offset"_a, "value"_a)
      .def(
          "compare_exchange",
          [](const PyRemote& self, nb::handle offset, nb::handle expected, nb::handle value) {
            return atomic(self, SENNIT_COMPARE_EXCHANGE, offset, word_of(value, "value"),
                          word_of(expected, "expected"));
          },
          "offset"_a, "expected"_a, "value"_a)
      .def_prop_ro("size", size_of)
      .def_prop_ro("mapped", is_mapped)
      .def_prop_ro("layout",
                   [](const PyRemote& self) -> nb::object {
                     return self.tensors.is_valid() ? self.tensors.attr("layout")() : nb::object(nb::dict());
                   })
      .def("__repr__", [](const PyRemote& self) {
        return text_of(
            fmt::format("<sennit.Remote: {}{} at {}{}>", size_text(size_of(self)),
                        self.tensors.is_valid() ? " in " + count_text(nb::len(self.tensors), "tensor") : "",
                        peer_text(self.peer.peer), is_mapped(self) ? ", mapped" : ""));
      });
}

}  // namespace sennit::python
