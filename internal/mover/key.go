package mover

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"math/big"
	"os"
	"path/filepath"
	"time"
)

// serverName is in every key's certificate. Trust rests on the key, which only one move's pods have.
const serverName = "mover"

// NewHalf returns one half of a key for one move, with which its movers know each other.
func NewHalf() []byte { return []byte(rand.Text()) }

// keys returns what both ends derive from the move's key.
func (c Config) keys() (*tls.Config, *chunker, error) {
	secret, err := os.ReadFile(filepath.Join(c.ControlDir, SecretHalf))
	if err != nil {
		return nil, nil, fmt.Errorf("load the move's key: %w", err)
	}
	salt, err := os.ReadFile(filepath.Join(c.ControlDir, RecordHalf))
	if err != nil {
		return nil, nil, fmt.Errorf("load the move's key: %w", err)
	}
	derived, err := hkdf.Key(sha256.New, secret, salt, serverName, ed25519.SeedSize+sumKeySize)
	if err != nil {
		return nil, nil, err
	}
	config, err := tlsConfig(ed25519.NewKeyFromSeed(derived[:ed25519.SeedSize]), c.Name)
	if err != nil {
		return nil, nil, fmt.Errorf("certify the move's key: %w", err)
	}
	chunks, err := newChunker(derived[ed25519.SeedSize:], chunkSizeFor(c.Size))
	return config, chunks, err
}

// tlsConfig serves both ends. The copy's name is the protocol, so the handshake fails unless they agree on it.
func tlsConfig(key ed25519.PrivateKey, name string) (*tls.Config, error) {
	certificate, err := certify(key)
	if err != nil {
		return nil, err
	}
	peers := x509.NewCertPool()
	peers.AddCert(certificate)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate.Raw}, PrivateKey: key}},
		MinVersion:   tls.VersionTLS13, ServerName: serverName, NextProtos: []string{name},
		RootCAs: peers, ClientCAs: peers, ClientAuth: tls.RequireAndVerifyClientCert, DynamicRecordSizingDisabled: true,
	}, nil
}

// certify gives the same certificate at both ends. The key ends with its move, so the dates exclude nothing.
func certify(key ed25519.PrivateKey) (*x509.Certificate, error) {
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1),
		DNSNames:     []string{serverName},
		NotBefore:    time.Unix(0, 0),
		NotAfter:     time.Date(9999, time.January, 1, 0, 0, 0, 0, time.UTC),
		ExtKeyUsage:  []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}
