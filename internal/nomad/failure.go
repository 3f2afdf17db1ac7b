package nomad

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/hashicorp/nomad/api"

	"github.com/cnimux/cnimux/internal/text"
)

// failure is a look-up's error in plain words.
type failure struct {
	msg     string
	passing bool // trying again may help
	refused bool // a server said no
}

func (f *failure) cni() error {
	if f.passing {
		return types.NewError(types.ErrTryAgainLater, f.msg, "")
	}
	return types.NewError(types.ErrInvalidNetworkConfig, f.msg, "")
}

func (c *Client) diagnose(err error) *failure {
	if reply, ok := errors.AsType[api.UnexpectedResponseError](err); ok {
		return c.diagnoseReply(reply.StatusCode(), reply.Body())
	}
	if request, ok := errors.AsType[*url.Error](err); ok {
		err = request.Err
	}
	_, wrongName := errors.AsType[x509.HostnameError](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case wrongName:
		return &failure{msg: fmt.Sprintf(`its certificate is for another name (%v); set nomad.tlsServerName, such as "client.global.nomad"`, err)}
	case untrusted:
		return &failure{msg: fmt.Sprintf("its certificate is not trusted (%v); set nomad.caCert to the cluster's CA", err)}
	case strings.Contains(err.Error(), "remote error: tls:"): // crypto/tls does not export the type
		return &failure{msg: fmt.Sprintf("it demands a client certificate from its CA (%v); set nomad.clientCert and nomad.clientKey", err)}
	case errors.Is(err, http.ErrSchemeMismatch):
		return &failure{msg: "it does not speak TLS; use http:// in nomad.address"}
	case errors.Is(err, context.DeadlineExceeded):
		return &failure{passing: true, msg: "it did not answer in time; check the Nomad servers"}
	}
	return &failure{passing: true, msg: fmt.Sprintf("it cannot be reached (%v); check nomad.address and that the agent is running", err)}
}

// diagnoseReply has only Nomad's words to go by: most faults come as a 500,
// and so does a token that may not see the allocation.
func (c *Client) diagnoseReply(status int, body string) *failure {
	says := func(words string) bool { return strings.Contains(strings.ToLower(body), words) }
	denied := status == http.StatusForbidden || says("unknown allocation") || says("permission denied") || says("acl token")
	switch {
	case denied && !c.hasToken:
		return &failure{refused: true, msg: "ACLs are on and no token is set; set nomad.tokenFile to a file with a token that has read-job"}
	case says("unknown allocation"):
		return &failure{refused: true, msg: "the token may not read this job; give its policy read-job in the job's namespace"}
	case denied:
		return &failure{refused: true, msg: "the token was rejected: it does not exist, has expired or lacks read-job; put a valid one in nomad.tokenFile"}
	case status == http.StatusNotFound, says("uuid"):
		return &failure{refused: true, msg: "Nomad has no such allocation; check that nomad.address is this node's own agent, and that Nomad is the runtime"}
	case says("https server"):
		return &failure{msg: "it expects TLS; use https:// in nomad.address, and set nomad.caCert"}
	case says("no cluster leader"):
		return &failure{passing: true, msg: "the cluster has no leader; restore the Nomad servers' quorum"}
	case status >= http.StatusInternalServerError, status == http.StatusTooManyRequests:
		return &failure{passing: true, msg: fmt.Sprintf("the agent got no answer from a server (%d %s); check the Nomad servers", status, text.Line(body, 200))}
	}
	return &failure{msg: fmt.Sprintf("it answered %d %s; check nomad.address", status, text.Line(body, 200))}
}
