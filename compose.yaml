# Label Studio and the fourclick backend. The steps are in docs/deploying.md.
services:
  label-studio:
    image: heartexlabs/label-studio:1.23.2
    restart: unless-stopped
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["label-studio:/label-studio/data", "editor-script:/editor-script:ro"]
    depends_on:
      editor-script:
        condition: service_completed_successfully
    environment:
      PYTHONPATH: /editor-script  # Remove this line for the stock editor.
      # Docker may add proxy variables. Without this, the proxy would receive the backend's credentials.
      no_proxy: 172.29.90.2,localhost,127.0.0.1,${no_proxy:-${NO_PROXY:-}}
      COLLECT_ANALYTICS: "false"
      LATEST_VERSION_CHECK: "false"
      SENTRY_DSN: ""
      FRONTEND_SENTRY_DSN: ""
      # Label Studio's default banned subnets, minus the backend's IP address.
      USE_DEFAULT_BANNED_SUBNETS: "false"
      USER_ADDITIONAL_BANNED_SUBNETS: "\
        0.0.0.0/8,10.0.0.0/8,100.64.0.0/10,127.0.0.0/8,169.254.0.0/16,172.16.0.0/13,172.24.0.0/14,172.28.0.0/16,\
        172.29.0.0/18,172.29.64.0/20,172.29.80.0/21,172.29.88.0/23,172.29.90.0/31,172.29.90.3/32,172.29.90.4/30,\
        172.29.90.8/29,172.29.90.16/28,172.29.90.32/27,172.29.90.64/26,172.29.90.128/25,172.29.91.0/24,\
        172.29.92.0/22,172.29.96.0/19,172.29.128.0/17,172.30.0.0/15,192.0.0.0/24,192.0.2.0/24,192.88.99.0/24,\
        192.168.0.0/16,198.18.0.0/15,198.51.100.0/24,203.0.113.0/24,224.0.0.0/3,::/127,::ffff:0:0/96,\
        ::ffff:0:0:0/96,64:ff9b::/96,64:ff9b:1::/48,100::/64,2001::/32,2001:20::/28,2001:db8::/32,2002::/16,\
        fc00::/7,fe80::/10,ff00::/8"

  # Runs at each `docker compose up`, so the script always comes from the same build as the backend.
  editor-script:
    build: .
    command: ["script", "install", "--directory", "/editor-script"]
    volumes: ["editor-script:/editor-script"]
    network_mode: none

  fourclick:
    build: .
    restart: unless-stopped
    volumes: ["models:/models"]
    networks:
      default:
        ipv4_address: 172.29.90.2
    environment:
      LABEL_STUDIO_URL: http://label-studio:8080
      LABEL_STUDIO_API_KEY: ${LABEL_STUDIO_API_KEY:-}
      no_proxy: label-studio,${no_proxy:-${NO_PROXY:-}}
      BASIC_AUTH_USER: fourclick
      BASIC_AUTH_PASS: ${BASIC_AUTH_PASS:?Set BASIC_AUTH_PASS in .env}

networks:
  default:
    ipam:
      config:
        - subnet: 172.29.90.0/24
          ip_range: 172.29.90.128/25

volumes:
  editor-script:
  label-studio:
  models:
