// Flannel runs flannel's VXLAN backend on its etcd registry, for the benchmark.
// It is flanneld without the cloud backends, whose SDKs are most of that program.
//
//	flannel ETCD-URL DEVICE    print the node's subnet, and keep the routes to the others
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"sync"

	"github.com/flannel-io/flannel/pkg/backend"
	_ "github.com/flannel-io/flannel/pkg/backend/vxlan"
	"github.com/flannel-io/flannel/pkg/ip"
	"github.com/flannel-io/flannel/pkg/ipmatch"
	"github.com/flannel-io/flannel/pkg/subnet/etcd"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	ctx := context.Background()
	store := &etcd.EtcdConfig{Endpoints: os.Args[1:2], Prefix: "/flannel"}
	const renewMinutes = 60
	subnets := must(etcd.NewLocalManager(ctx, store, ip.IP4Net{}, ip.IP6Net{}, renewMinutes))
	config := must(subnets.GetNetworkConfig(ctx))
	underlay := must(ipmatch.LookupExtIface(os.Args[2], "", "", must(ipmatch.GetIPFamily(true, false)), ipmatch.PublicIPOpts{}))
	vxlan := must(backend.NewManager(ctx, subnets, underlay).GetBackend(config.BackendType))
	network := must(vxlan.RegisterNetwork(ctx, new(sync.WaitGroup), config))
	fmt.Println("subnet", network.Lease().Subnet)
	network.Run(ctx)
}
