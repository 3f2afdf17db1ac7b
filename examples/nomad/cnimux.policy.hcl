# All that cnimux's token needs: to read the allocation that it is attaching.
namespace "*" {
  capabilities = ["read-job"]
}
