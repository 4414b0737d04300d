// Puts and gets, and the life of any access.
#include <algorithm>
#include <cstring>

#include "openmpi/access.hpp"

namespace sennit::openmpi {
namespace {

using Way = WayChooser::Way;

int free_access_request(ompi_request_t** handle) {
  const Lock lock;  // Its end may still be under way.
  if (!REQUEST_COMPLETE(*handle)) return MPI_ERR_REQUEST;
  OMPI_REQUEST_FINI(*handle)
  release(std::exchange(*handle, MPI_REQUEST_NULL));
  return OMPI_SUCCESS;
}

std::uint64_t number_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

/// Blocks for one region, with their local addresses.
struct BlockList {
  void add(std::uint64_t here, const Place& there, std::uint64_t size) {
    if (sizes.empty()) first = there;
    bytes += size;
    local.push_back(here);
    remote.push_back(there.offset);
    sizes.push_back(size);
    lowest = std::min(lowest, here);
    end = std::max(end, here + size);
  }

  [[nodiscard]] sennit_blocks blocks() {
    for (std::uint64_t& address : local) address -= lowest;
    return {sizeof(sennit_blocks), reinterpret_cast<void*>(lowest),
            end - lowest,          first.remote,
            sizes.size(),          {local.data()},
            {remote.data()},       {sizes.data()}};
  }

  Place first{};
  std::uint64_t bytes = 0;
  std::vector<std::uint64_t> local, remote, sizes;
  std::uint64_t lowest = UINT64_MAX;
  std::uint64_t end = 0;
};

/// Where the remote data is, if both are contiguous and it lies in one region.
std::optional<Place> only_place(Target& target, const Data& local, const Data& remote) {
  const std::size_t size = std::min(local.size(), remote.size());
  if (size == 0 || !local.contiguous() || !remote.contiguous()) return std::nullopt;
  const Place place = target.locate(number_of(remote.start()));
  return place.room >= size ? std::optional(place) : std::nullopt;
}

Way way_to(Target& target, const Place& place, std::size_t blocks, std::size_t bytes) {
  return target.chooser && !place.on_device && sennit_remote_mapped(place.remote) == 0
             ? target.chooser->choose(blocks, bytes)
             : Way::direct;
}

sennit_blocks one_block(const Data& local, const Place& place, std::size_t size) {
  return {sizeof(sennit_blocks),   local.start(),  size, place.remote, 1, {},
          {nullptr, place.offset}, {nullptr, size}};
}

}  // namespace

Access::Access(Window& window, Target& target, ompi_request_t** request) : window_(window), target_(target) {
  if (request != nullptr) {
    if ((request_ = OBJ_NEW(ompi_request_t)) == nullptr) throw std::bad_alloc();
    OMPI_REQUEST_INIT(request_, false)
    request_->req_type = OMPI_REQUEST_WIN;
    request_->req_state = OMPI_REQUEST_ACTIVE;
    request_->req_status = ompi_status_empty;
    request_->req_free = free_access_request;
    request_->req_mpi_object.win = &window.handle;
    *request = request_;
  }
  ++window_.open;
  ++target_.open;
}

Access::~Access() {
  if (collected_) {
    try {
      if (error_ == MPI_SUCCESS)
        Convertor(results_, Convertor::unpacking).unpack(collected_.get(), collected_size_);
    } catch (...) {
      error_ = current_failure();
    }
    release(results_.type);
  }
  if (asked_ != nullptr) asked_->note_answer(Lock::pauses);
  window_.note_error(error_);
  --window_.open;
  --target_.open;
  if (request_ == nullptr) return;
  request_->req_status.MPI_ERROR = error_;
  ompi_request_complete(request_, true);
}

void Access::Part::on_end() noexcept {
  --access->parts_;
  if (access->error_ == MPI_SUCCESS) access->error_ = result_of(*this);
  flags &= ~std::uint32_t{SENNIT_SERVED};
  std::exchange(access, nullptr)->target_.spare.reset(this);
}

void Access::finish_parts(Lock& lock) {
  while (parts_ > 0) lock.pause();
  check(error_);
}

char* Access::collect(const Data& results, std::size_t size) {
  if (results.contiguous()) return results.start();
  collected_ = allocate(size);
  collected_size_ = size;
  results_ = results;
  OBJ_RETAIN(results.type);
  return collected_.get();
}

void Access::move(Lock& lock, sennit_direction direction, const sennit_blocks& blocks, Way way) {
  add_part(lock, [&](sennit_request* part) {
    if (way != Way::direct) part->flags |= SENNIT_SERVED;
    return sennit_move(direction, &blocks, 1, nullptr, part);
  });
  if (way != Way::question || asked_ != nullptr) return;
  asked_ = &*target_.chooser;
  asked_->note_question(Lock::pauses);
}

void Access::move(Lock& lock, sennit_direction direction, const Data& local, const Data& remote) {
  const std::size_t total = std::min(local.size(), remote.size());
  if (total == 0) return;
  if (const std::optional<Place> place = only_place(target_, local, remote))
    return move(lock, direction, one_block(local, *place, total), way_to(target_, *place, 1, total));
  const auto post = [&](BlockList& list) {
    const Way way = way_to(target_, list.first, list.sizes.size(), list.bytes);
    move(lock, direction, list.blocks(), way);
  };
  constexpr std::size_t most_blocks = 16384;
  Blocks here(local);
  Blocks there(remote);
  BlockList list;
  for (std::size_t done = 0; done < total;) {
    const iovec near = here.peek();
    const iovec far = there.peek();
    const Place place = target_.locate(number_of(far.iov_base));
    if (!list.sizes.empty() && (place.remote != list.first.remote || list.sizes.size() == most_blocks)) {
      post(list);
      list = {};
    }
    const std::size_t size = std::min({near.iov_len, far.iov_len, place.room});
    list.add(number_of(near.iov_base), place, size);
    here.skip(size);
    there.skip(size);
    done += size;
  }
  post(list);
}

void transfer(Window& window, sennit_direction direction, const Data& local, const Destination& destination,
              ompi_request_t** request) {
  Lock lock;
  Target& target = window.target_for_access(lock, destination.rank);
  const Data remote = data_at(target, destination);
  const auto access = [&] { return std::make_shared<Access>(window, target, request); };
  if (const auto place = request == nullptr ? only_place(target, local, remote) : std::nullopt) {
    const std::size_t size = std::min(local.size(), remote.size());
    if (place->here != nullptr && sennit_memory_of(local.start()) == SENNIT_HOST) {
      direction == SENNIT_READ ? std::memmove(local.start(), place->here, size)
                               : std::memmove(place->here, local.start(), size);
      return;
    }
    const sennit_blocks block = one_block(local, *place, size);
    const Way way = way_to(target, *place, 1, size);
    if (way != Way::direct || sennit_try_move(direction, &block) != SENNIT_OK)
      access()->move(lock, direction, block, way);
    return;
  }
  access()->move(lock, direction, local, remote);
}

}  // namespace sennit::openmpi
