package cluster

import (
	"encoding/json"
	"net"
	"net/http"
	"strconv"
)

// Catalogue returns each address:port that a service has now, in the catalogue
// of a provider: "consul" or "nomad".
func (c *Cluster) Catalogue(provider, service string) []string {
	c.host.Helper()
	if provider == "consul" {
		return c.consulCatalogue(service)
	}
	instances, _, err := c.API.Services().Get(service, nil)
	c.host.Must(err)
	var addresses []string
	for _, instance := range instances {
		addresses = append(addresses, net.JoinHostPort(instance.Address, strconv.Itoa(instance.Port)))
	}
	return addresses
}

func (c *Cluster) consulCatalogue(service string) []string {
	c.host.Helper()
	response, err := http.Get("http://127.0.0.1:8500/v1/catalog/service/" + service)
	c.host.Must(err)
	defer response.Body.Close()
	var instances []struct {
		ServiceAddress string
		ServicePort    int
	}
	c.host.Must(json.NewDecoder(response.Body).Decode(&instances))
	var addresses []string
	for _, instance := range instances {
		addresses = append(addresses, net.JoinHostPort(instance.ServiceAddress, strconv.Itoa(instance.ServicePort)))
	}
	return addresses
}
