# A coordinator and eight throttled devices that train on built-in data: see docs/containers.md.
# Written by `fedmocha fleet compose > docker-compose.yml`. To change it, edit deploy/profiles.toml
# or src/fedmocha/fleet/plan.py and run that again.
name: fedmocha
services:
  coordinator:
    image: fedmocha:local
    pull_policy: build
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args: {BASE: '${FEDMOCHA_BASE_IMAGE:-python:3.12-slim}'}
    command: [fedmocha, coordinator, --devices=8, '--listen=0.0.0.0:7447', '--advertise=coordinator:7447',
      '--page=0.0.0.0:${FEDMOCHA_PAGE_PORT:-7448}', --test-fraction=0.25]
    volumes: ['coordinator:/state']
    ports: ['127.0.0.1:${FEDMOCHA_PAGE_PORT:-7448}:${FEDMOCHA_PAGE_PORT:-7448}']
    labels: {fedmocha.fleet: compose, fedmocha.service: coordinator}
    security_opt: [no-new-privileges]
    cap_drop: [ALL]
    restart: on-failure:10
    healthcheck:
      test: [CMD, fedmocha, status, --json, --limit=0]
      interval: 5s
      start_period: 180s
  setup:
    image: fedmocha:local
    pull_policy: never
    depends_on:
      coordinator: {condition: service_healthy}
    command: [python, -m, fedmocha.fleet.provision, --demo, laptop-1=laptop-1, laptop-2=laptop-2,
      phone-1=phone-1, phone-2=phone-2, phone-3=phone-3, old-phone-1=old-phone-1, wearable-1=wearable-1,
      wearable-2=wearable-2]
    volumes: ['coordinator:/state', 'laptop-1:/devices/laptop-1', 'laptop-2:/devices/laptop-2',
      'phone-1:/devices/phone-1', 'phone-2:/devices/phone-2', 'phone-3:/devices/phone-3', 'old-phone-1:/devices/old-phone-1',
      'wearable-1:/devices/wearable-1', 'wearable-2:/devices/wearable-2']
    labels: {fedmocha.fleet: compose, fedmocha.service: setup}
    security_opt: [no-new-privileges]
    cap_drop: [ALL]
  laptop-1:
    image: fedmocha:local
    pull_policy: never
    depends_on:
      setup: {condition: service_completed_successfully}
    command: [python, -m, fedmocha.fleet.launch, '--link=down_kbit=30000,up_kbit=15000,round_trip_ms=2,loss=0.0,mtu=1500',
      fedmocha, agent, /device/rows.npz, --name=laptop-1, --join-file=/device/invite, --state=/device/state,
      --min-rows=0]
    environment: {FEDMOCHA_SHAPING: '${FEDMOCHA_SHAPING:-on}', no_grpc_proxy: coordinator}
    volumes: ['laptop-1:/device']
    labels: {fedmocha.fleet: compose, fedmocha.service: laptop-1, fedmocha.device: laptop-1,
      fedmocha.profile: laptop}
    security_opt: [no-new-privileges]
    cap_drop: [ALL]
    cap_add: [NET_ADMIN, SETUID, SETGID]
    user: root
    devices: [/dev/net/tun]
    cpu_period: 20000
    cpu_quota: 20000
    mem_limit: 2048m
    memswap_limit: 2048m
    restart: on-failure:10
    healthcheck:
      test: [CMD, sh, -c, 'ss -Htn state established dport = :7447 | grep -q .']
      interval: 10s
      start_period: 180s
  laptop-2:
    image: fedmocha:local
    pull_policy: never
    depends_on:
      setup: {condition: service_completed_successfully}
    command: [python, -m, fedmocha.fleet.launch, '--link=down_kbit=30000,up_kbit=15000,round_trip_ms=2,loss=0.0,mtu=1500',
      fedmocha, agent, /device/rows.npz, --name=laptop-2, --join-file=/device/invite, --state=/device/state,
      --min-rows=0]
    environment: {FEDMOCHA_SHAPING: '${FEDMOCHA_SHAPING:-on}', no_grpc_proxy: coordinator}
    volumes: ['laptop-2:/device']
    labels: {fedmocha.fleet: compose, fedmocha.service: laptop-2, fedmocha.device: laptop-2,
      fedmocha.profile: laptop}
    security_opt: [no-new-privileges]
    cap_drop: [ALL]
    cap_add: [NET_ADMIN, SETUID, SETGID]
    user: root
    devices: [/dev/net/tun]
    cpu_period: 20000
    cpu_quota: 20000
    mem_limit: 2048m
    memswap_limit: 2048m
    restart: on-failure:10
    healthcheck:
      test: [CMD, sh, -c, 'ss -Htn state established dport = :7447 | grep -q .']
      interval: 10s
      start_period: 180s
  phone-1:
    image: fedmocha:local
    pull_policy: never
    depends_on:
      setup: {condition: service_completed_successfully}
    command: [python, -m, fedmocha.fleet.launch, '--link=down_kbit=12000,up_kbit=12000,round_trip_ms=70,loss=0.0,mtu=1500',
      fedmocha, agent, /device/rows.npz, --name=phone-1, --join-file=/device/invite, --state=/device/state,
      --min-rows=0]
    environment: {FEDMOCHA_SHAPING: '${FEDMOCHA_SHAPING:-on}', no_grpc_proxy: coordinator}
    volumes: ['phone-1:/device']
    labels: {fedmocha.fleet: compose, fedmocha.service: phone-1, fedmocha.device: phone-1, fedmocha.profile: phone}
    security_opt: [no-new-privileges]
    cap_drop: [ALL]
    cap_add: [NET_ADMIN, SETUID, SETGID]
    user: root
    devices: [/dev/net/tun]
    cpu_period: 20000
    cpu_quota: 6000
    mem_limit: 1024m
    memswap_limit: 1024m
    restart: on-failure:10
    healthcheck:
      test: [CMD, sh, -c, 'ss -Htn state established dport = :7447 | grep -q .']
      interval: 10s
      start_period: 180s
  phone-2:
    image: fedmocha:local
    pull_policy: never
    depends_on:
      setup: {condition: service_completed_successfully}
    command: [python, -m, fedmocha.fleet.launch, '--link=down_kbit=12000,up_kbit=12000,round_trip_ms=70,loss=0.0,mtu=1500',
      fedmocha, agent, /device/rows.npz, --name=phone-2, --join-file=/device/invite, --state=/device/state,
      --min-rows=0]
    environment: {FEDMOCHA_SHAPING: '${FEDMOCHA_SHAPING:-on}', no_grpc_proxy: coordinator}
    volumes: ['phone-2:/device']
    labels: {fedmocha.fleet: compose, fedmocha.service: phone-2, fedmocha.device: phone-2, fedmocha.profile: phone}
    security_opt: [no-new-privileges]
    cap_drop: [ALL]
    cap_add: [NET_ADMIN, SETUID, SETGID]
    user: root
    devices: [/dev/net/tun]
    cpu_period: 20000
    cpu_quota: 6000
    mem_limit: 1024m
    memswap_limit: 1024m
    restart: on-failure:10
    healthcheck:
      test: [CMD, sh, -c, 'ss -Htn state established dport = :7447 | grep -q .']
      interval: 10s
      start_period: 180s
  phone-3:
    image: fedmocha:local
    pull_policy: never
    depends_on:
      setup: {condition: service_completed_successfully}
    command: [python, -m, fedmocha.fleet.launch, '--link=down_kbit=12000,up_kbit=12000,round_trip_ms=70,loss=0.0,mtu=1500',
      fedmocha, agent, /device/rows.npz, --name=phone-3, --join-file=/device/invite, --state=/device/state,
      --min-rows=0]
    environment: {FEDMOCHA_SHAPING: '${FEDMOCHA_SHAPING:-on}', no_grpc_proxy: coordinator}
    volumes: ['phone-3:/device']
    labels: {fedmocha.fleet: compose, fedmocha.service: phone-3, fedmocha.device: phone-3, fedmocha.profile: phone}
    security_opt: [no-new-privileges]
    cap_drop: [ALL]
    cap_add: [NET_ADMIN, SETUID, SETGID]
    user: root
    devices: [/dev/net/tun]
    cpu_period: 20000
    cpu_quota: 6000
    mem_limit: 1024m
    memswap_limit: 1024m
    restart: on-failure:10
    healthcheck:
      test: [CMD, sh, -c, 'ss -Htn state established dport = :7447 | grep -q .']
      interval: 10s
      start_period: 180s
  old-phone-1:
    image: fedmocha:local
    pull_policy: never
    depends_on:
      setup: {condition: service_completed_successfully}
    command: [python, -m, fedmocha.fleet.launch, '--link=down_kbit=1600,up_kbit=768,round_trip_ms=300,loss=0.002,mtu=1500',
      fedmocha, agent, /device/rows.npz, --name=old-phone-1, --join-file=/device/invite, --state=/device/state,
      --min-rows=0]
    environment: {FEDMOCHA_SHAPING: '${FEDMOCHA_SHAPING:-on}', no_grpc_proxy: coordinator}
    volumes: ['old-phone-1:/device']
    labels: {fedmocha.fleet: compose, fedmocha.service: old-phone-1, fedmocha.device: old-phone-1,
      fedmocha.profile: old-phone}
    security_opt: [no-new-privileges]
    cap_drop: [ALL]
    cap_add: [NET_ADMIN, SETUID, SETGID]
    user: root
    devices: [/dev/net/tun]
    cpu_period: 20000
    cpu_quota: 3000
    mem_limit: 512m
    memswap_limit: 512m
    restart: on-failure:10
    healthcheck:
      test: [CMD, sh, -c, 'ss -Htn state established dport = :7447 | grep -q .']
      interval: 10s
      start_period: 180s
  wearable-1:
    image: fedmocha:local
    pull_policy: never
    depends_on:
      setup: {condition: service_completed_successfully}
    command: [python, -m, fedmocha.fleet.launch, '--link=down_kbit=32,up_kbit=32,round_trip_ms=200,loss=0.005,mtu=576',
      fedmocha, agent, /device/rows.npz, --name=wearable-1, --join-file=/device/invite, --state=/device/state,
      --min-rows=0]
    environment: {FEDMOCHA_SHAPING: '${FEDMOCHA_SHAPING:-on}', no_grpc_proxy: coordinator}
    volumes: ['wearable-1:/device']
    labels: {fedmocha.fleet: compose, fedmocha.service: wearable-1, fedmocha.device: wearable-1,
      fedmocha.profile: wearable}
    security_opt: [no-new-privileges]
    cap_drop: [ALL]
    cap_add: [NET_ADMIN, SETUID, SETGID]
    user: root
    devices: [/dev/net/tun]
    cpu_period: 20000
    cpu_quota: 1600
    mem_limit: 128m
    memswap_limit: 128m
    restart: on-failure:10
    healthcheck:
      test: [CMD, sh, -c, 'ss -Htn state established dport = :7447 | grep -q .']
      interval: 10s
      start_period: 180s
  wearable-2:
    image: fedmocha:local
    pull_policy: never
    depends_on:
      setup: {condition: service_completed_successfully}
    command: [python, -m, fedmocha.fleet.launch, '--link=down_kbit=32,up_kbit=32,round_trip_ms=200,loss=0.005,mtu=576',
      fedmocha, agent, /device/rows.npz, --name=wearable-2, --join-file=/device/invite, --state=/device/state,
      --min-rows=0]
    environment: {FEDMOCHA_SHAPING: '${FEDMOCHA_SHAPING:-on}', no_grpc_proxy: coordinator}
    volumes: ['wearable-2:/device']
    labels: {fedmocha.fleet: compose, fedmocha.service: wearable-2, fedmocha.device: wearable-2,
      fedmocha.profile: wearable}
    security_opt: [no-new-privileges]
    cap_drop: [ALL]
    cap_add: [NET_ADMIN, SETUID, SETGID]
    user: root
    devices: [/dev/net/tun]
    cpu_period: 20000
    cpu_quota: 1600
    mem_limit: 128m
    memswap_limit: 128m
    restart: on-failure:10
    healthcheck:
      test: [CMD, sh, -c, 'ss -Htn state established dport = :7447 | grep -q .']
      interval: 10s
      start_period: 180s
volumes:
  coordinator: {}
  laptop-1: {}
  laptop-2: {}
  phone-1: {}
  phone-2: {}
  phone-3: {}
  old-phone-1: {}
  wearable-1: {}
  wearable-2: {}
